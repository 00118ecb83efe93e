"""Tensor, context, expert and pipeline parallelism, alone and together, against one plain process."""

from itertools import combinations

import pytest

from tests.lm.layouts import assert_follows, divided, model, reference_of, short_documents

thorough = pytest.mark.thorough
AXES = ("tp", "cp", "ep", "pp")


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    return short_documents(tmp_path_factory.mktemp("documents"))


def case(family, workers, marks=thorough, **options):
    name = f"{family} on {workers}, " + " ".join(f"{key}={value}" for key, value in options.items())
    return pytest.param(family, workers, options, marks=marks, id=name)


@pytest.mark.parametrize(
    ("family", "workers", "options"),
    [
        case("qwen3_moe", 4, marks=(), cp=2, ep=4, tp=2),
        case("deepseek_v3", 4, marks=(), pp=2, ep=2, activation_checkpointing=True),
        # Each axis alone, which at degree 2 is also the pair with FSDP.
        *(case("qwen3_moe", 4, **{axis: 2}) for axis in AXES),
        *(case("qwen3_moe", 4, **{axis: 4}) for axis in ("cp", "ep", "pp")),
        *(case("qwen3_moe", 4, **dict.fromkeys(pair, 2)) for pair in combinations(AXES, 2)),
        case("qwen3_moe", 8, pp=2, cp=2, tp=2, ep=2, activation_checkpointing=True),
        case("mixtral", 4, ep=2, cp=2, shard_over=2, activation_checkpointing="selective"),
        case("deepseek_v3", 4, tp=2, cp=2),
        case("qwen2", 4, pp=2, pipeline_chunks=2, shard_over=1),
        case("llama", 4, pp=2, tp=2, pipeline_layers=[3, 1]),
        case("gemma3_text", 4, pp=2, cp=2, fused_ops=False),
        case("gpt_neox", 4, tp=2, cp=2),
        case("gpt_neox", 3, pp=3),
    ],
)
def test_a_layout_follows_one_plain_process(train, documents, family, workers, options):
    # The dense families also cover rows that are one document each.
    layers = [*model(family), documents if family not in ("llama", "gpt_neox") else {}]
    assert_follows(train(*layers, divided(**options), workers=workers), reference_of(*layers))
