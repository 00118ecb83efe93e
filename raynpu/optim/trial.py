"""Tries the user's optimizer on a few small tensors, to refuse one whose result a resume or sharding would change."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from raynpu.config.optimization import CustomOptimizerConfig
from raynpu.config.schema import EngineConfig
from raynpu.data.seeding import seeded
from raynpu.errors import InputError, RaynpuError
from raynpu.optim.base import Role
from raynpu.optim.custom import CustomOptimizer

# By the number of axes. A matrix is above the 4,096 elements from which optimizers commonly factor or quantize state.
_SHAPES = {0: (), 1: (96,), 2: (144, 128), 3: (6, 24, 32), 4: (24, 16, 3, 3), 5: (12, 8, 3, 3, 3)}
_STEPS = 24
_RATE = 1e-2
_TOLERANCE = 1e-4

# Takes a full tensor, and returns a view of the shard that one rank holds.
Cut = Callable[[Tensor], Tensor]


class Findings(NamedTuple):
    """What the trial has learned about the optimizer."""

    # Elements of state for each element of a parameter.
    state_ratio: float
    is_elementwise: bool


def check_custom_optimizer(config: CustomOptimizerConfig, engine: EngineConfig, axes: set[int]) -> Findings:
    """Raises InputError if the optimizer fails, or if a resume or the engine's sharding changes its updates.

    `axes` is the set of `ndim` over the model's parameters.
    """
    shapes = {f"{n}.{copy}": _SHAPES[n] for n in sorted(axes & _SHAPES.keys()) for copy in range(2)}
    try:
        expected, state_ratio = _run_steps(config, shapes, [_whole])
        resumes = _agree(_run_steps(config, shapes, [_whole], resume_at=_STEPS // 2)[0], expected)
    except RaynpuError:
        raise
    except Exception as error:
        raise InputError(
            f"optimizer.name={config.name} fails on a few tensors on the CPU, where it is tried before the run: "
            f"{type(error).__name__}: {error}"
        ) from error
    if not resumes:
        raise InputError(
            f"optimizer.name={config.name} would not resume with the same result. "
            "It must keep all that changes in `self.state[parameter]` or in its parameter groups."
        )
    if not all(_is_elementwise(config, shapes, cuts, expected) for cuts in _cuts_under(engine)):
        raise InputError(
            f"optimizer.name={config.name} is not elementwise: on the parts of tensors that {engine.label} gives each "
            "rank, it makes other updates than on whole ones. Set engine.name=ddp."
        )
    return Findings(state_ratio, _is_elementwise(config, shapes, _in_two(_flat), expected))


def _cuts_under(engine: EngineConfig) -> list[list[Cut]]:
    """Returns each way in which the engine shards a tensor, as the cuts of two ranks."""
    if engine.is_ddp:
        return []
    if engine.stage:
        return [_in_two(_flat)]
    by_columns = (
        [_in_two(lambda tensor: tensor.T if tensor.ndim == 2 else tensor)] if engine.tensor_parallel > 1 else []
    )
    return [_in_two(torch.atleast_1d), *by_columns]


def _in_two(view: Cut) -> list[Cut]:
    """Returns the cuts that take the first third of a view's rows, and the rest."""
    return [lambda whole: view(whole)[: len(view(whole)) // 3], lambda whole: view(whole)[len(view(whole)) // 3 :]]


def _flat(tensor: Tensor) -> Tensor:
    return tensor.view(-1)


def _whole(tensor: Tensor) -> Tensor:
    return tensor


def _is_elementwise(
    config: CustomOptimizerConfig, shapes: Mapping[str, tuple[int, ...]], cuts: list[Cut], expected: Tensor
) -> bool:
    try:
        return _agree(_run_steps(config, shapes, cuts)[0], expected)
    except Exception:  # It has run on whole tensors, so it is their shapes that it needs.
        return False


def _agree(found: Tensor, expected: Tensor) -> bool:
    return torch.allclose(found, expected, rtol=_TOLERANCE, atol=_TOLERANCE * _RATE, equal_nan=True)


def _run_steps(
    config: CustomOptimizerConfig, shapes: Mapping[str, tuple[int, ...]], cuts: list[Cut], resume_at: int | None = None
) -> tuple[Tensor, float]:
    """Runs a few steps, with one optimizer for each cut.

    Returns the change of the weights, and the elements of optimizer state for each element of a weight.
    """
    generator = torch.Generator().manual_seed(0)

    def draw() -> dict[str, Tensor]:
        # The magnitudes vary widely, so that a norm or a threshold over a whole tensor changes the result.
        sizes = {name: 10 ** (3 * torch.rand(shape, generator=generator) - 2) for name, shape in shapes.items()}
        return {name: size * torch.randn(size.shape, generator=generator) for name, size in sizes.items()}

    first = {name: values / 100 for name, values in draw().items()}
    gradients = [draw() for _ in range(_STEPS)]
    weights = {name: values.clone() for name, values in first.items()}
    for cut in cuts:
        masters = {name: nn.Parameter(cut(values).contiguous().clone()) for name, values in first.items()}
        optimizer = _build(config, first, masters, is_cut=cut is not _whole)
        for step, gradient in enumerate(gradients):
            if step == resume_at:
                optimizer = _resumed(optimizer, _build(config, first, masters, is_cut=False), list(masters), step)
            for name, master in masters.items():
                master.grad = cut(gradient[name]).contiguous().clone()
            optimizer.set_rate(_RATE * (1 - step / _STEPS))
            with seeded(step):
                optimizer.clipped_step(torch.ones(()), 1.0, None)
        for name, master in masters.items():
            cut(weights[name]).copy_(master.detach())
    state = sum(tensor.numel() for name in masters for tensor in optimizer.state_of(name).values())
    change = torch.cat([(weights[name] - first[name]).flatten() for name in shapes])
    return change, state / len(change)


def _build(
    config: CustomOptimizerConfig, whole: dict[str, Tensor], masters: Mapping[str, Tensor], is_cut: bool
) -> CustomOptimizer:
    roles = dict.fromkeys(whole, Role(1.0, False))
    since = dict.fromkeys(whole, 0)
    optimizer = CustomOptimizer(config, whole if is_cut else masters, since, roles)
    if is_cut:
        optimizer.use_partitions(dict(masters))
    return optimizer


def _resumed(old: CustomOptimizer, new: CustomOptimizer, names: list[str], updates: int) -> CustomOptimizer:
    """Moves the state of `old` into `new`, as a checkpoint and a resume would."""
    new.restore_state(updates, old.describe_state())
    for name in names:
        for key, tensor in new.state_of(name).items():
            tensor.copy_(old.state_of(name)[key])
    return new
