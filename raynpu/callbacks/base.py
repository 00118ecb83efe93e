"""The contract between a callback and the training loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, SupportsFloat, TypeVar

if TYPE_CHECKING:
    from torch import Tensor, nn

    from raynpu.tasks.base import Task

T = TypeVar("T")


class Run(Protocol):
    """The state of the training run on one rank, which each hook of a `Callback` receives.

    Attributes:
        step: The last step that was taken. It is 0 before the first step, and the checkpoint's step after a resume.
        rank: This worker's global rank.
        model: This rank's model. Under FSDP and ZeRO-3, read its parameters with `weight`.
        task: The run's task. `task.config` is the run's config.
        metrics: This step's `train/...` values and, once it has been evaluated, its `val/...` values. They are the same
            on every rank.
        scoring: A digest of each evaluation's data and method: the task's own under "", and each benchmark's under its
            name. Scores are comparable only while their digest stays the same.

    Example:
        >>> def after_evaluation(self, run):
        ...     run.log({"head_norm": run.weight("lm_head.weight").norm()})
    """

    step: int
    rank: int
    model: nn.Module
    task: Task
    metrics: dict[str, float]
    scoring: dict[str, str]

    def log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Records metrics at this step. Only rank 0's values are kept.

        Args:
            metrics: Numbers or scalar tensors, by name.

        Raises:
            ValueError: A name is empty, or is `step`, `time` or `event`.
        """

    def log_text(self, name: str, text: str) -> None:
        """Stores rank 0's text as the artifact `name/step-N/text.txt`.

        Args:
            name: The artifact's folder: up to 100 letters, digits, `_` and `-`.
            text: The file's content.

        Raises:
            ValueError: The name is not of that form.
        """

    def infer(self, function: Callable[[nn.Module], T]) -> T:
        """Runs the model in evaluation mode and without gradients, under any engine.

        Every rank must call this equally often.

        Args:
            function: Gets the model, and calls it.

        Returns:
            What `function` returns.
        """

    def weight(self, name: str) -> Tensor:
        """Gathers a parameter, under any engine. Every rank must call this.

        Args:
            name: The parameter's name in `model.named_parameters()`.

        Returns:
            An unsharded copy of the parameter.
        """

    def save(self) -> None:
        """Asks for a checkpoint of this step. One rank's call is enough."""

    def stop(self) -> None:
        """Ends the run at this step, as finished. One rank's call is enough."""


class Callback:
    """The base class of code that runs between training steps. Override the hooks that you need.

    Name a subclass in the config's `callbacks`. Every rank builds its own instance from the entry's `arguments`, and
    calls every hook with a `Run`. An exception in a hook ends the run with its traceback, and is not retried.

    Example:
        >>> class StopBelow(raynpu.Callback):
        ...     def __init__(self, loss):
        ...         self.loss = loss
        ...
        ...     def after_evaluation(self, run):
        ...         if run.metrics["val/loss"] < self.loss:
        ...             run.stop()
        >>> raynpu.train("recipe.yaml", {"callbacks": [{"name": StopBelow, "arguments": {"loss": 2.0}}]})
    """

    def before_training(self, run: Run) -> None:
        """Is called before the first step, and again after each resume or restart, following `load_state_dict`."""

    def after_step(self, run: Run) -> None:
        """Is called after the optimizer's update, and before the step's evaluation and checkpoint."""

    def after_evaluation(self, run: Run) -> None:
        """Is called with the scores in `run.metrics`, before the step's checkpoint."""

    def after_training(self, run: Run) -> None:
        """Is called after the last checkpoint of a finished run, and not if the run fails or is interrupted."""

    def state_dict(self) -> dict[str, Any]:
        """Returns the state to store in a checkpoint. Only rank 0's state is stored.

        Returns:
            A dict that serializes to at most 1 MiB of JSON.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the state when the run resumes or restarts.

        Args:
            state: What rank 0's `state_dict` returned. Every rank gets the same.
        """
