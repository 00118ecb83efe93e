"""Times each fused operator against its plain form, and a step of Qwen3-0.6B against a plain loop, on one device."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Qwen3Config, Qwen3ForCausalLM

from raynpu.accelerators.base import DTYPES, Accelerator
from raynpu.diagnostics.results import OperatorTiming
from raynpu.diagnostics.timing import best_seconds
from raynpu.kernels import plain
from raynpu.kernels.interface import Kernels
from raynpu.models.causal_lm.cost import sample_cost
from raynpu.models.causal_lm.fused.apply_kernels import apply_kernels
from raynpu.models.causal_lm.fused.loss_head import loss_terms

# A fused form that takes over this multiple of the plain form's time should be turned off. Less is within the noise.
_SLOWER = 1.1
# The first of the repeats also warms up. Operators run several times in a row, as they do in a model.
_REPEATS = 4
_IN_A_ROW = 5
# The device memory needed to time 4,096 tokens, since the plain loop holds several copies of their logits.
_FULL_CONTEXT_BYTES = 48 * 2**30
_HEAD_WIDTH = 128
_EXPERTS = 16
_CHOICES = 8  # experts for each token

_Operator = Callable[..., Tensor | tuple[Tensor, ...]]


@dataclass(frozen=True)
class Shape:
    """The sizes of the Qwen3 model and of the sequence that are timed."""

    name: str
    tokens: int
    width: int = 1024
    layers: int = 28
    vocabulary: int = 151_936

    @property
    def heads(self) -> int:
        return 2 * self.width // _HEAD_WIDTH


def compare_speeds(
    accelerator: Accelerator, kernels: Kernels, precision: str, is_fast: bool, peak_tflops: float | None
) -> dict[str, object]:
    """Returns the operators' and the steps' timings. A slow device, such as an emulated one, runs a miniature model."""
    memory = accelerator.module.get_device_properties(accelerator.device.index).total_memory
    shape = Shape("Qwen3-0.6B", 4096 if memory >= _FULL_CONTEXT_BYTES else 2048)
    shape = shape if is_fast else Shape("a miniature Qwen3", 32, width=128, layers=2, vocabulary=512)
    operators = _time_operators(accelerator, kernels, DTYPES[precision], shape)
    loops = {"raynpu": kernels, "plain loop": None}
    return {
        "model": shape.name,
        "tokens": shape.tokens,
        "precision": precision,
        "operators": operators,
        "turn_off": slower_than_plain(operators),
        "steps": [
            {"loop": name, **_time_step(accelerator, own, precision, shape, peak_tflops)} for name, own in loops.items()
        ],
    }


def slower_than_plain(operators: list[OperatorTiming]) -> list[str]:
    """Returns the names of the fused operators that are clearly slower than their plain forms."""
    return [row["operator"] for row in operators if row["fused_ms"] > _SLOWER * row["plain_ms"]]


def _time_operators(
    accelerator: Accelerator, kernels: Kernels, dtype: torch.dtype, shape: Shape
) -> list[OperatorTiming]:
    def milliseconds(operator: _Operator, arguments: tuple[object, ...]) -> float:
        return 1000 * best_seconds(accelerator, _REPEATS, partial(_forward_backward, operator, arguments)) / _IN_A_ROW

    rows: list[OperatorTiming] = []
    inputs = _inputs(accelerator.device, dtype, shape)
    for name in kernels.names():
        arguments = inputs[name]()
        fused_ms, plain_ms = (milliseconds(getattr(source, name), arguments) for source in (kernels, plain))
        rows.append({"operator": name, "fused_ms": fused_ms, "plain_ms": plain_ms})
    return rows


def _forward_backward(operator: _Operator, arguments: tuple[object, ...]) -> None:
    leaves = [value for value in arguments if isinstance(value, Tensor) and value.requires_grad]
    for _ in range(_IN_A_ROW):
        returned = operator(*arguments)
        result = returned[0] if isinstance(returned, tuple) else returned
        torch.autograd.grad(result, leaves, result.detach())


def _inputs(device: torch.device, dtype: torch.dtype, shape: Shape) -> dict[str, Callable[[], tuple[object, ...]]]:
    """Returns, for each operator, a function that makes arguments of the shapes that the model would pass.

    The experts' operators get those of a mixture-of-experts model of the same width.
    """
    tokens = shape.tokens
    width = shape.width
    rows = shape.tokens * _CHOICES
    heads = shape.heads, shape.heads // 2, shape.heads // 2

    def random(*sizes: int) -> Tensor:
        return torch.randn(sizes, device=device, dtype=dtype, requires_grad=True)

    def whole(below: int, *sizes: int) -> Tensor:
        return torch.randint(below, sizes).to(device)

    def by_heads(count: int) -> Tensor:
        return random(1, tokens, count, _HEAD_WIDTH).transpose(1, 2)

    def gated() -> tuple[Tensor]:
        return (random(tokens, 6 * width),)

    documents = (tokens // 8, tokens // 2, tokens)
    scale = _HEAD_WIDTH**-0.5
    return {
        "rms_norm": lambda: (random(tokens, width), random(width), 1e-6),
        "rotary": lambda: (by_heads(shape.heads), by_heads(1).detach(), by_heads(1).detach()),
        "swiglu": gated,
        "geglu": gated,
        "cross_entropy": lambda: (random(tokens // 4, shape.vocabulary), whole(shape.vocabulary, tokens // 4)),
        "linear": lambda: (random(1, tokens, width), random(3 * width, width), None),
        "causal_attention": lambda: (*map(by_heads, heads), scale),
        "varlen_attention": lambda: (*(random(tokens, n, _HEAD_WIDTH) for n in heads), documents, scale, None, 0.0),
        "grouped_linear": lambda: (
            random(rows, width),
            random(_EXPERTS, width, width),
            torch.full((_EXPERTS,), rows // _EXPERTS, device=device),
        ),
        "permute": lambda: (random(tokens, width), whole(_EXPERTS, tokens, _CHOICES)),
        "unpermute": lambda: (
            random(rows, width),
            torch.randperm(rows).to(device, torch.int32),
            torch.rand(tokens, _CHOICES, device=device, requires_grad=True),
        ),
    }


def _time_step(
    accelerator: Accelerator, kernels: Kernels | None, precision: str, shape: Shape, peak_tflops: float | None
) -> dict[str, float | None]:
    """Times a training step on one sequence, with gradient clipping and fused AdamW.

    Without `kernels`, the model and the loss are transformers' own.
    """
    model = _model(accelerator.device, shape)
    tokens = torch.randint(shape.vocabulary, (1, shape.tokens))
    tokens = tokens.to(accelerator.device)
    flops = sample_cost(model, shape.tokens).flops or 0
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> None:
        with accelerator.autocast(precision):
            if kernels is None:
                loss = model(input_ids=tokens, labels=tokens).loss
            else:
                loss = loss_terms(model, tokens, tokens.roll(-1), z_loss=0)["tokens"] / shape.tokens
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    with ExitStack() as undo:
        if kernels is not None:
            apply_kernels(model, kernels, undo)
        seconds = best_seconds(accelerator, _REPEATS, step)
    mfu = flops / seconds / (peak_tflops * 1e12) if peak_tflops else None
    return {"step_ms": 1000 * seconds, "tokens_per_s": shape.tokens / seconds, "mfu": mfu}


def _model(device: torch.device, shape: Shape) -> Qwen3ForCausalLM:
    sizes: dict[str, Any] = {
        "vocab_size": shape.vocabulary,
        "hidden_size": shape.width,
        "intermediate_size": 3 * shape.width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.heads // 2,
        "head_dim": _HEAD_WIDTH,
    }
    with device:
        return Qwen3ForCausalLM(Qwen3Config(**sizes, tie_word_embeddings=True, use_cache=False))
