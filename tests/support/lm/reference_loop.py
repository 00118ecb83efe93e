"""One plain process that trains as raynpu says it does, with transformers' own model and autograd for every term."""

from dataclasses import dataclass, field

import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM

from raynpu.data.order import sample_at
from raynpu.data.text.packing import Packed
from raynpu.tasks.lm.task import LanguageModelTask

BIAS = "e_score_correction_bias"


@dataclass
class Reference:
    losses: dict = field(default_factory=dict)
    norms: dict = field(default_factory=dict)
    # For each step, [layers, experts].
    loads: dict = field(default_factory=dict)
    # Of step 1 and 2, after clipping.
    gradients: dict = field(default_factory=dict)
    weights: dict = field(default_factory=dict)


def documents_of(sample):
    """Each as its inputs and targets, without the padding after the sample's last target."""
    if not isinstance(sample, Packed):
        sample = Packed(sample[:-1], sample[1:], [0])
    inputs, targets = (torch.tensor(each.astype("int64")) for each in (sample.inputs, sample.targets))
    length = int((targets != -100).nonzero().max()) + 1
    starts = sorted({0, *(int(start) for start in sample.starts if start < length)})
    return [(inputs[start:end], targets[start:end]) for start, end in zip(starts, [*starts[1:], length], strict=True)]


def plain_loop(config):
    task = LanguageModelTask(config)
    reference = Reference()
    model = AutoModelForCausalLM.from_config(
        task.model_config, attn_implementation="eager", experts_implementation="eager"
    )
    model.load_state_dict(task.build_model().state_dict())
    samples = task.dataset("train")
    size = config.train.batch_size
    options = config.optimizer
    optimizer = torch.optim.AdamW(model.parameters(), options.lr, options.betas, options.eps, weight_decay=0)
    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    routed = {router: [] for router in routers}
    for router in routers:
        router.register_forward_hook(lambda router, _, output: routed[router].append(output))
    for step in range(1, config.train.steps + 1):
        places = [sample_at((step - 1) * size + slot, len(samples), config.run.seed) for slot in range(size)]
        documents = [document for place in places for document in documents_of(samples[place])]
        logits = torch.cat([model(inputs[None]).logits[0] for inputs, _ in documents])
        targets = torch.cat([targets for _, targets in documents])
        loss = functional.cross_entropy(logits, targets)
        loss = loss + config.model.z_loss * logits[targets != -100].logsumexp(-1).square().mean()
        if routers:
            loss = loss + _balancing_loss(model.config, routed, reference.loads.get(step - 1))
            reference.loads[step] = torch.stack([_load(router, outputs) for router, outputs in routed.items()])
        optimizer.zero_grad()
        loss.backward()
        reference.norms[step] = torch.nn.utils.clip_grad_norm_(model.parameters(), config.train.grad_clip).item()
        if step <= 2:
            reference.gradients[step] = {name: weight.grad.clone() for name, weight in model.named_parameters()}
        optimizer.step()
        reference.losses[step] = loss.item()
        for router, load in zip(routers, reference.loads.get(step, ()), strict=True):
            if hasattr(router, BIAS):
                router.get_buffer(BIAS).add_(config.model.router_bias_rate * (load.float().mean() - load).sign())
            routed[router].clear()
    stored = {name: tensor for name, tensor in model.named_buffers() if name.endswith(BIAS)}
    reference.weights = {name: weight.detach() for name, weight in model.named_parameters()} | stored
    return reference


def _load(router, outputs):
    return torch.cat([choices for _, _, choices in outputs]).flatten().bincount(minlength=router.num_experts)


def _balancing_loss(config, routed, previous_loads):
    terms = []
    for layer, (router, outputs) in enumerate(routed.items()):
        logits = torch.cat([logits for logits, _, _ in outputs])
        scores = logits.sigmoid() if hasattr(router, BIAS) else logits.exp()
        load = torch.ones(router.num_experts) if previous_loads is None else previous_loads[layer]
        shares = router.top_k * load / load.sum()
        terms.append(router.num_experts * (shares * (scores / scores.sum(1, keepdim=True)).mean(0)).sum())
    return getattr(config, "router_aux_loss_coef", 0) * torch.stack(terms).mean()
