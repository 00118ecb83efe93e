"""The readers of benchmarks, by kind."""

from collections.abc import Callable
from typing import Any

from raynpu.config.benchmarks import BenchmarkConfig
from raynpu.data.text.benchmarks.lambada import read_passages
from raynpu.data.text.benchmarks.multiple_choice import read_questions
from raynpu.data.text.reading.records import Skipped
from raynpu.data.text.schema import DataConfig
from raynpu.data.text.tokenizing.tokenizer import Tokenizer
from raynpu.errors import InputError

READERS: dict[str, Callable[[str, DataConfig, Tokenizer, int | None], tuple[list[Any], Skipped]]] = {
    "lambada": read_passages,
    "multiple_choice": read_questions,
}


def read_benchmark(benchmark: BenchmarkConfig, seq_len: int, tokenizer: Tokenizer) -> list[Any]:
    """Returns a benchmark's samples.

    The training corpus's reading settings do not apply, since a score is comparable only if no question was skipped.
    """
    data = DataConfig(seq_len=seq_len, ignore_unknown_fields=True)
    try:
        samples, _ = READERS[benchmark.kind](benchmark.path, data, tokenizer, benchmark.max_samples)
    except InputError as error:
        raise InputError(f"The benchmark {benchmark.name}: {str(error).splitlines()[0]}") from None
    if not samples:
        raise InputError(f"The benchmark {benchmark.name}: {benchmark.path} is empty.")
    return samples
