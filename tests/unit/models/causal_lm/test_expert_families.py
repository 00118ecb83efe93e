"""Experts of the families with transformers' experts interface. benchmarks/expert_families.py checks all of them."""

import pytest

from raynpu.formats.manifest import migrate_manifest
from tests.support.lm import mixtures
from tests.support.lm.layouts import assert_follows, divided, model, reference_of

thorough = pytest.mark.thorough


# Between them: biases, transposed stacks, no gate, a norm for each expert, a bias outside the router, a router with
# layers of its own that returns probabilities, and experts without weights.
@pytest.mark.parametrize("family", ["gpt_oss", "ergo", "minimax_m2", "gemma4_text", "longcat_flash"])
def test_a_family_computes_as_in_transformers_and_is_balanced(family):
    mixtures.check_products_and_loads(mixtures.tiny_mixture(family))
    mixtures.check_balancing_loss(mixtures.tiny_mixture(family))
    mixtures.check_anatomy(mixtures.tiny_mixture(family))


@thorough
@pytest.mark.parametrize(
    ("family", "options"),
    [("gpt_oss", {"activation_checkpointing": True}), ("qwen3_5_moe_text", {"overlap_experts": False})],
)
def test_divided_experts_follow_one_plain_process(train, family, options):
    layers = [*model(family), {"train.steps": 3, "eval.enabled": False}]
    assert_follows(train(*layers, divided(ep=2, **options), workers=2), reference_of(*layers))


@pytest.mark.parametrize(("family", "loads", "stays_balanced"), [("olmoe", None, False), ("mixtral", [[1, 2]], True)])
def test_a_stored_mixture_is_balanced_only_if_it_was(family, loads, stays_balanced):
    stored = {
        "format_version": 3,
        "config": {"task": "lm", "model": {"family": family, "balance_experts": True}},
        "progress": {"balances_experts": True, "expert_loads": loads},
        "tensors": {"model/model.layers.0.mlp.experts.down_proj": {"pieces": []}},
    }
    assert migrate_manifest(stored, "manifest.json")["config"]["model"]["balance_experts"] is stays_balanced
