"""What a step asks of the emulated NPU."""

import json
from dataclasses import replace

import pytest

from benchmarks.counting import works
from benchmarks.counting.report import least_bytes

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
UNTIED = replace(works.FSDP, model=works.FSDP.model | {"tie_word_embeddings": False})


@pytest.mark.parametrize("work", [works.DENSE, UNTIED], ids=["ddp", "fsdp"])
def test_a_dense_step_waits_once_and_sends_no_more_than_it_must(on_npus, tmp_path, work):
    work = replace(work, model=work.model | {"num_hidden_layers": 2, "vocab_size": 512}, length=32)
    on_npus.forks.variables["TORCH_NPU_FALLBACK_CPU_DISABLE"] = "1"
    on_npus(*works.recipe(work, tmp_path / "counts.json"), "log.every=1000", workers=works.RANKS)
    counts = json.loads((tmp_path / "counts.json").read_text())
    assert (counts["waits"], counts["on_ai_cpu"]) == (1, 0)
    assert counts["sent_mb"] * 2**20 == pytest.approx(least_bytes(work), rel=1e-3)
    assert counts["early_collectives"] > 0
    assert counts["launches"]["FlashAttentionScore"] == counts["launches"]["SwiGluGrad"] == 2 * works.MICRO_BATCHES


def test_divided_experts_wait_once_a_layer_and_exchange_their_tokens_behind_their_products(on_npus, tmp_path):
    sizes = {"num_hidden_layers": 1, "vocab_size": 512, "num_experts": 8, "num_experts_per_tok": 2}
    work = replace(works.MIXTURE, model=works.MIXTURE.model | sizes, length=32)
    on_npus.forks.variables["TORCH_NPU_FALLBACK_CPU_DISABLE"] = "1"
    on_npus(*works.recipe(work, tmp_path / "counts.json"), "log.every=1000", workers=works.RANKS)
    counts = json.loads((tmp_path / "counts.json").read_text())
    assert (counts["waits"], counts["on_ai_cpu"]) == (1 + works.MICRO_BATCHES, 0)
    assert counts["early_all_to_all_share"] >= 0.8
