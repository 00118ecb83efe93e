"""`raynpu.verify`, the function behind the command of that name."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from raynpu.api import driver_imports
from raynpu.config.layers import Layer, is_override
from raynpu.config.loading import load_config
from raynpu.driver.configuring import job_config
from raynpu.driver.result import Result
from raynpu.errors import InputError
from raynpu.launch import choice, torchrun
from raynpu.verification.result import Verification

if TYPE_CHECKING:
    from raynpu.verification.step import Against


def verify(
    source: Layer | Result,
    *overrides: Layer,
    step: int | None = None,
    against: Against = "cpu",
    samples: int | None = None,
) -> Verification:
    """Computes one step on the device as training does, and compares it with a reference, module by module.

    Args:
        source: A config, as for `train`, which means its first step. Or a model, as for `evaluate`, which means the
            step after it.
        *overrides: More settings, as for `train`. A model of your own task needs its `task` again.
        step: Another step. It is reached by training from the checkpoint before it, in a scratch run.
        against: The reference: "cpu" for plain fp32 on the CPU, "plain" for the device's own plain operators in fp32,
            or "device" for the same operators and precision on a second device of the node.
        samples: Stop after the micro-batch that reaches this many samples. The default is the whole step.

    Returns:
        A dict with `agrees`, `step` and `first_difference`, which are also its attributes. A notebook shows it as a
        table. A difference raises nothing.

    Raises:
        InputError: The source cannot be opened, the step cannot be reached, or a setting or a file must be changed.
        RunFailed: The step started and could not be computed.
        Interrupted: It was asked to stop.

    Example:
        >>> result = raynpu.verify("my-run", step=1200)
        >>> result.agrees or result.first_difference["module"]
    """
    if against not in ("cpu", "plain", "device"):
        raise InputError(f"against must be cpu, plain or device, not {against!r}.")
    for name, number in (("step", step), ("samples", samples)):
        if number is not None and (type(number) is not int or number < 1):
            raise InputError(f"{name} must be a whole number from 1, not {number!r}.")
    first: Layer = str(source.checkpoint) if isinstance(source, Result) else source
    layers = [first, *overrides] if _is_config(first) else list(overrides)
    common = job_config(layers, [])
    if torchrun.is_external_rank(common):
        raise InputError("`raynpu verify` starts its own worker. Run it once, without torchrun or srun.")
    with driver_imports(common):
        from raynpu.verification.job import run_verification
        from raynpu.verification.target import target_of_config, target_of_source

        if _is_config(first):
            target = target_of_config(layers, step)
        else:
            target = target_of_source(str(first), layers, load_config(layers, partial=True), step)
        return run_verification(target, against, samples, choice.open_launcher)


def _is_config(layer: Layer) -> bool:
    """Returns whether the first argument is a config or an override, and not the name of a SOURCE."""
    if not isinstance(layer, str | os.PathLike):
        return True
    is_file = os.path.isfile(layer) and not str(layer).endswith((".bin", ".pt", ".pth", ".ckpt", ".safetensors"))
    return is_override(layer) or is_file or (str(layer).endswith((".yaml", ".yml")) and not os.path.isdir(layer))
