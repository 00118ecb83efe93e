"""Hybrids of linear attention pack documents without a leak. A family that cannot gets one conversation a row."""

from dataclasses import replace

import pytest
import torch

from raynpu import InputError
from raynpu.api import training_config
from raynpu.driver.plan import make_plan
from raynpu.kernels import plain
from raynpu.kernels.interface import Kernels
from raynpu.models.causal_lm.fused import linear_attention
from tests.support.lm.packed import HYBRID_SIZES, difference_from_documents_alone, masked, packed_batch, task_of
from tests.support.lm.published import (
    CHATS,
    HYBRID,
    chat_tuning,
    load_as_published,
    loss_of_chats_alone,
    save_published,
)
from tests.support.runs import ENGINES, ROOT, largest_difference, with_kernels

EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
FAMILIES = {
    "qwen3_5_text": HYBRID_SIZES,
    "qwen3_5_moe_text": HYBRID_SIZES | EXPERTS,
    "qwen3_next": HYBRID_SIZES | EXPERTS,
}
# The plain forms take the place of a device's kernels, so that the code around each of them runs.
NAMES = ("rms_norm", "rotary", "swiglu", "varlen_attention", *linear_attention.KERNELS)
AS_IF_FUSED = replace(Kernels(), **{name: getattr(plain, name) for name in NAMES})


def hybrid(family, *layers):
    return task_of(*masked(family, FAMILIES[family]), *layers)


@pytest.mark.parametrize("way", ["fused and recomputed", "without fused_ops"])
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_are_those_of_the_documents_alone(family, way):
    is_fused = way != "without fused_ops"
    task = hybrid(family, {"engine.activation_checkpointing": is_fused})
    task.model_spec.check_model()
    batch = packed_batch(task, [[0, 9, 10, 64], [0, 2, 69]], length=70)
    difference, used = difference_from_documents_alone(task, AS_IF_FUSED if is_fused else None, batch=batch)
    assert difference < 1e-5 and set(used) == (set(NAMES) if is_fused else set())


def test_changing_one_document_changes_no_bit_of_anothers_logits():
    task = hybrid("qwen3_5_text")
    model = task.build_model()
    batch = packed_batch(task, [[0, 9, 12]], length=80)
    changed = batch["inputs"].clone()
    changed[0, 9:12] += 1
    with with_kernels(task, model, Kernels()), task.forward_context(model, batch):
        before, after = (model(input_ids=tokens).logits[0] for tokens in (batch["inputs"], changed))
    assert (before != after).any(1).nonzero().flatten().tolist() == [9, 10, 11]


def test_a_call_without_documents_and_one_with_a_cache_give_transformers_results():
    task = hybrid("qwen3_next")
    model = task.build_model().eval()
    tokens = torch.arange(32).view(2, 16)
    expected = model(tokens, use_cache=False).logits
    with with_kernels(task, model, AS_IF_FUSED):
        torch.testing.assert_close(model(tokens, use_cache=False).logits, expected)
        cache = model(tokens[:, :15], use_cache=True).cache
        torch.testing.assert_close(model(tokens[:, 15:], cache=cache).logits, expected[:, 15:])


def test_context_parallelism_is_refused():
    with pytest.raises(InputError, match="cannot divide linear attention"):
        hybrid(
            "qwen3_5_text", {"engine": {"name": "fsdp", "context_parallel": 2}, "cluster.workers": 2}
        ).model_spec.division.check()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("recipe", "billions", "devices"), [("9b", 9, 8), ("27b", 27, 64), ("35b-a3b-lora", 36, 8), ("35b-a3b", 35, 64)]
)
def test_a_recipe_has_its_models_size_and_fits(recipe, billions, devices):
    config = training_config([ROOT / f"configs/tune/qwen3.5-{recipe}.yaml"], needs_storage=False)
    summary = make_plan(config, needs_data=False).summary()
    assert round(summary["parameters"] / 1e9) == billions and config.cluster.workers == devices
    assert summary["fits"] and summary["mfu"]


LAYOUTS = {
    "zero3": ENGINES["zero3"],
    "pipeline": {"engine": {"name": "fsdp", "pipeline_parallel": 2}},
    "expert": {"engine": {"name": "fsdp", "expert_parallel": 2, "activation_checkpointing": True}},
}


@pytest.mark.thorough
def test_every_layout_gives_the_weights_of_one_worker(train, tmp_path):
    for family, layouts in {"qwen3_5_text": ("zero3",), "qwen3_5_moe_text": ("pipeline", "expert")}.items():
        job = [chat_tuning(save_published(tmp_path / family, family, **HYBRID)), "train.batch_size=2"]
        alone = train(*job, name=family).weights()
        for name in layouts:
            assert largest_difference(train(*job, LAYOUTS[name], name=name, workers=2).weights(), alone) < 1e-5, name


@pytest.mark.thorough
def test_a_family_that_cannot_be_packed_gets_one_conversation_a_row(train, tmp_path):
    source = save_published(tmp_path / "source", "mamba2")
    job = [chat_tuning(source), {"train.batch_size": len(CHATS)}]
    run = train(*job)
    expected = loss_of_chats_alone(load_as_published(source), source).item()
    assert run.curve() == {1: pytest.approx(expected, abs=1e-4)}
    assert train.evaluate(source, {"data": job[0]["data"]}).metrics["val/loss"] == pytest.approx(expected, abs=1e-4)
    assert train("train.epochs=2").last_step == 2
    with pytest.raises(InputError, match="this mamba2 model cannot be packed"):
        train(*job, "data.pack=true", name="packed")
