"""The rules by which a corpus is cut into splits, and which settings of evaluation suit text."""

from fractions import Fraction
from itertools import accumulate, pairwise

from raynpu.config.schema import EvalConfig
from raynpu.data.text.schema import DataConfig
from raynpu.errors import InputError

MOST_HELD_OUT = 1_000_000


def check_evaluation(evaluation: EvalConfig, data: DataConfig) -> None:
    """Refuses the settings of `eval` that do not apply to this data."""
    for name in ("scales", "flip", "window"):
        if getattr(evaluation, name) != EvalConfig.model_fields[name].default:
            raise InputError(f"eval.{name} applies to task=segmentation only.")
    if data.seq_len and (evaluation.stride or 0) > data.seq_len:
        raise InputError(
            f"eval.stride={evaluation.stride} is above data.seq_len={data.context}, and would skip tokens."
        )
    if evaluation.benchmark and (not isinstance(data.val, str) or evaluation.split != "val" or evaluation.stride):
        raise InputError(
            f"eval.benchmark={evaluation.benchmark} scores one file or glob in data.val, with no eval.stride or "
            "eval.split."
        )
    if evaluation.stride and data.format == "chat":
        raise InputError("eval.stride does not apply to data.format=chat, whose conversations are scored whole.")


def split_ranges(data: DataConfig, tokens: int) -> dict[str, tuple[int, int]]:
    """Returns the range that each split takes of a corpus of this many tokens, or of conversations for chat data."""
    if data.val:
        return {"train": (0, tokens)}
    if data.split is None:
        held_out = min(max(tokens // 100, 1 if data.format == "chat" else 2), MOST_HELD_OUT, tokens)
        return {"train": (0, tokens - held_out), "val": (tokens - held_out, tokens)}
    weights = [Fraction(str(weight)) for weight in data.split_weights]
    edges = [int(tokens * reached / sum(weights)) for reached in accumulate([Fraction(0), *weights])]
    cuts = zip(("train", "val", "test"), pairwise(edges), weights, strict=True)
    return {name: cut for name, cut, weight in cuts if weight}
