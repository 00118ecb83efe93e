"""Current families across workers, with document masks and the z-loss; their plans and their recipes."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from raynpu import InputError
from raynpu.api import training_config
from raynpu.data.order import sample_at
from raynpu.driver.plan import make_plan
from raynpu.models.causal_lm.parallel import plans
from raynpu.tasks.lm.task import LanguageModelTask
from tests.support.lm.packed import logits_alone, masked, mean_loss
from tests.support.lm.tiny import tiny_config
from tests.support.runs import ENGINES, ROOT, largest_difference

STEPS = 3
BATCH = 5
RATE = 0.1
Z_LOSS = 0.01
RUN = {
    "train": {"steps": STEPS, "batch_size": BATCH, "micro_batch_size": 2, "grad_clip": None},
    "optimizer": {"name": "sgd", "lr": RATE},
    "schedule.name": "constant",
    "model.z_loss": Z_LOSS,
}
DIVIDED = {"engine": {"name": "fsdp", "tensor_parallel": 2}}
RECOMPUTED = {"engine.activation_checkpointing": True}


def plain_loop(config):
    """Trains in one process that gives transformers one document at a time. Returns the weights and z-losses."""
    task = LanguageModelTask(config)
    z_losses = {}
    model = AutoModelForCausalLM.from_config(task.model_config)
    samples = task.dataset("train")
    model.load_state_dict(task.build_model().state_dict())
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for step in range(STEPS):
        batch = task.collate([samples[sample_at(step * BATCH + slot, len(samples), 0)] for slot in range(BATCH)])
        assert len(batch["document_ends"]) > BATCH
        logits = logits_alone(model, batch)
        z_loss = Z_LOSS * logits.logsumexp(-1).square().mean()
        optimizer.zero_grad()
        (mean_loss(logits, batch) + z_loss).backward()
        optimizer.step()
        z_losses[step + 1] = z_loss.item()
    return {name: parameter.detach() for name, parameter in model.named_parameters()}, z_losses


@pytest.mark.parametrize(
    ("family", "layout", "workers"),
    [
        pytest.param("qwen3", DIVIDED | RECOMPUTED, 4, id="qwen3-tp-fsdp-recomputed"),
        pytest.param("qwen3", ENGINES["zero3"] | RECOMPUTED, 2, id="qwen3-zero3-recomputed"),
        pytest.param("gemma3_text", DIVIDED, 2, id="gemma3_text-tp"),
        *(
            pytest.param(family, DIVIDED, 2, marks=pytest.mark.thorough, id=f"{family}-tp")
            for family in ("qwen2", "llama", "mistral", "olmo2", "phi3")
        ),
    ],
)
def test_workers_follow_one_process_that_takes_each_document_alone(train, tmp_path, family, layout, workers):
    corpus = tmp_path / "corpus.jsonl"
    corpus.write_text("".join(f'{{"text": "{number ** (number % 7)}"}}\n' for number in range(400)))
    options = [*masked(family), RUN, {"data.train": str(corpus)}]
    weights, z_losses = plain_loop(train.config(*options))
    run = train(*options, layout, workers=workers)
    assert largest_difference(run.weights(), weights) < 1e-5
    assert largest_difference(run.curve("train/loss/z_loss"), z_losses) < 1e-5


@pytest.mark.parametrize(
    ("family", "changes", "said"),
    [
        ("cohere", {"use_qk_norm": True}, "a part of the gradient of layers.0.self_attn.q_norm.weight"),
        ("apertus", {}, "a part of the gradient of layers.0.mlp.act_fn"),
        ("olmoe", {}, "holds experts"),
        ("gpt2", {}, "transformers gives it none"),
    ],
)
def test_a_plan_that_could_give_wrong_gradients_is_refused(family, changes, said):
    config = tiny_config(family, **changes)
    assert plans.degrees(config) == [1]
    with pytest.raises(InputError, match=said):
        plans.check_degree(config, 2)


def test_a_plan_with_an_unknown_style_is_refused(monkeypatch):
    config = tiny_config("llama")
    assert plans.degrees(config) == [1, 2]
    monkeypatch.setitem(config.base_model_tp_plan, "layers.*.mlp.up_proj", "packed_colwise")
    with pytest.raises(InputError, match="lacks the style packed_colwise"):
        plans.check_degree(config, 2)


@pytest.mark.parametrize(("name", "parameters"), [("qwen3-0.6b", 596_049_920), ("qwen3-8b", 8_190_735_360)])
def test_a_recipe_has_the_published_size_and_fits_its_devices(name, parameters):
    data = {"data": {"train": "builtin://python-docs", "tokenizer": "bytes"}}
    recipes = ROOT / "configs/pretrain"
    scratch = training_config([recipes / f"{name}.yaml", data])
    # The same model stands in for the download.
    instead = {"train.init_from": None, "model": {"family": "qwen3", "config": scratch.model.config}}
    for config in (scratch, training_config([recipes / f"{name}-continued.yaml", data, instead])):
        summary = make_plan(config).summary()
        assert summary["parameters"] == parameters and summary["memory_mb"]["total"] < 0.75 * 64 * 1024
