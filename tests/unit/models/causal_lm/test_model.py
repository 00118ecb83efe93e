"""The tuned model and its chunked loss against transformers' own."""

import copy
import logging
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from raynpu import InputError
from raynpu.config.loading import load_config
from raynpu.driver.plan import make_plan
from raynpu.kernels import chunked_loss, plain
from raynpu.kernels.cpu import matmul, tiled_loss
from raynpu.kernels.interface import Kernels
from raynpu.kernels.selection import cpu_kernels
from raynpu.models.causal_lm.fused.loss_head import LossHead
from raynpu.tasks import section_types
from raynpu.tasks.lm.task import LanguageModelTask
from tests.support.runs import TINY_LM, largest_difference, with_kernels

SWAPPED = replace(
    cpu_kernels("fp32"),
    linear=matmul.linear,
    **{name: getattr(plain, name) for name in ("rms_norm", "rotary", "swiglu", "geglu", "cross_entropy")},
)
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
FAMILIES = [
    ("gpt_neox", {"rotary_pct": 0.5, "use_parallel_residual": False}),
    ("llama", {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    ("gpt2", NO_DROPOUT),
    ("qwen2", {}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0}),
    ("qwen3", {"num_key_value_heads": 1, "head_dim": 8}),
    ("mistral", {"sliding_window": 4}),
    ("gemma3_text", {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}),
    ("gemma2", {"final_logit_softcapping": 0.3, "attn_logit_softcapping": None}),
    ("cohere", {"logit_scale": 3.0}),
    ("granite", {"logits_scaling": 0.25}),
    ("phi", {}),
]


def make_task(*layers):
    return LanguageModelTask(load_config([TINY_LM, *layers], section_types))


def gradients(model, loss):
    loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.usefixtures("onednn")
@pytest.mark.parametrize("offered", [Kernels(), SWAPPED], ids=["own", "swapped"])
@pytest.mark.parametrize(("family", "fields"), FAMILIES)
def test_loss_and_gradients_equal_those_of_transformers(monkeypatch, family, fields, offered):
    monkeypatch.setattr(chunked_loss, "_CPU_LOGITS", 1)
    task = make_task({"model": {"family": family, "config": fields}})
    torch.manual_seed(0)
    model = task.build_model()
    reference = copy.deepcopy(model)
    windows = torch.randint(256, (19, 17))
    windows[3, 9:] = -100
    output = reference(windows.clamp(min=0)[:, :-1])
    expected = torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), windows[:, 1:].flatten())
    batch = task.collate(list(windows.numpy()))
    count = task.count_targets(batch)["tokens"]
    with with_kernels(task, model, offered):
        assert isinstance(model.get_output_embeddings(), LossHead)
        loss = task.loss(model, batch)["tokens"] / count
        with torch.no_grad():
            scores = task.summarize(task.evaluate(model, batch))
    assert [loss.item(), scores["loss"]] == pytest.approx([expected.item()] * 2, abs=1e-5)
    assert scores["accuracy"] == (output.logits.argmax(-1) == windows[:, 1:]).sum().item() / count
    assert largest_difference(gradients(model, loss), gradients(reference, expected)) < 1e-6


def test_a_model_with_logits_of_its_own_keeps_them(caplog):
    task = make_task()
    model = task.build_model()
    forward = model.forward

    def cubed(**inputs):
        output = forward(**inputs)
        output.logits = output.logits**3
        return output

    model.forward = cubed
    batch = task.collate([task.dataset("train")[0]])
    with caplog.at_level(logging.WARNING), with_kernels(task, model, Kernels()):
        expected = torch.nn.functional.cross_entropy(cubed(input_ids=batch["inputs"]).logits[0], batch["targets"][0])
        assert task.loss(model, batch)["tokens"].item() / 16 == pytest.approx(expected.item())
    assert "holds them whole" in caplog.text


@pytest.mark.parametrize("is_tiled", [False, True])
def test_a_pass_makes_no_full_logits_no_mask_and_no_read_from_the_device(is_tiled):
    class Watch(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.largest = 0
            self.operators = []

        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            result = operator(*arguments, **(keywords or {}))
            self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
            self.operators.append((operator.__name__, keywords or {}))
            return result

    task = make_task("model.config.vocab_size=40000", "data.seq_len=512")
    model = task.build_model()
    batch = task.collate([task.dataset("train")[index] for index in range(4)])
    kernels = Kernels(linear_cross_entropy=tiled_loss.linear_cross_entropy if is_tiled else None)
    with with_kernels(task, model, kernels), Watch() as watch:
        task.loss(model, batch)["tokens"].backward()
    assert watch.largest <= 4 * 512 * 40000 // 4
    attention = [keywords for name, keywords in watch.operators if "flash_attention" in name]
    assert attention and all(keywords.get("attn_mask") is None for keywords in attention)
    # The tiles are for CPUs alone, where reading a value costs nothing.
    assert is_tiled or not [name for name, _ in watch.operators if "local_scalar" in name or "nonzero" in name]


def test_plan_counts_parameters_and_flops_as_torch_does():
    plan = make_plan(load_config([TINY_LM, "model.family=llama"], section_types))
    model = plan.task.build_model()
    model.config._attn_implementation = "eager"
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 16, dtype=torch.long)).logits.sum().backward()
    assert plan.parameters == model.num_parameters()
    assert plan.cost.flops == pytest.approx(counter.get_total_flops(), rel=0.001)


@pytest.mark.parametrize("family", ["gpt_neox", "llama", "gpt2", "qwen2"])
def test_sizes_left_out_are_small(family):
    config = load_config([{"model.family": family, "data.train": "builtin://python-docs"}], section_types)
    assert 500_000 < make_plan(config).parameters < 1_500_000


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["model.config.num_attention_heads=5"], "num_attention_heads=5 does not divide hidden_size=32"),
        (["model.family=gpt2", "model.config.n_head=5"], "does not divide"),
        (["model.family=llama", "model.config.num_key_value_heads=3"], "num_key_value_heads=3 does not divide"),
        (["model.family=llama", "model.config.hidden_size=6"], "even"),
        (["model.config.hiden_size=5"], "Unknown key model.config.hiden_size .* Did you mean hidden_size"),
        (["model.config.hidden_size=wide"], "hidden_size must be a whole number"),
        (["model.config.hidden_act=soft"], "soft"),
        (["model.config.vocab_size=100"], "vocab_size=100 is below the tokenizer's 256"),
        (["model.config.max_position_embeddings=8"], "is below data.seq_len=16"),
        (["model.family=lama"], "Did you mean llama"),
    ],
)
def test_a_bad_model_is_refused(overrides, said):
    with pytest.raises(InputError, match=said):
        make_plan(load_config([TINY_LM, *overrides], section_types))


@pytest.mark.parametrize("family", ["gpt_neox", "llama", "gpt2", "qwen2"])
@pytest.mark.thorough
def test_the_final_model_loads_in_transformers_and_scores_the_same(train, tmp_path, family):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = "Ünïcode, spaces  and\nlines: 训练. " * 3
    (tmp_path / "val.txt").write_text(text)
    options = {"model.family": family, "data.val": str(tmp_path / "val.txt"), "eval.max_samples": None}
    run = train(TINY_LM, options, "optimizer.lr=0.02", "train.micro_batch_size=1", workers=3)
    model = AutoModelForCausalLM.from_pretrained(run.folder / "model")
    ids = AutoTokenizer.from_pretrained(run.folder / "model")(text, return_tensors="pt").input_ids[0]
    assert ids.tolist() == list(text.encode())
    windows = [ids[start : start + 17] for start in range(0, len(ids) - 1, 16)]
    total = sum(
        torch.nn.functional.cross_entropy(model(w[None, :-1]).logits[0], w[1:], reduction="sum") for w in windows
    )
    metrics = run.result["metrics"]
    assert metrics["val/tokens"] == len(ids) - 1 and len(windows[-1]) < 17
    assert metrics["val/loss"] == pytest.approx(total.item() / (len(ids) - 1), abs=1e-5)
    assert run.returned.sample.startswith("Ünïcode")
