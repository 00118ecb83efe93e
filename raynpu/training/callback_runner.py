"""Calls the callbacks on one rank, and applies a request from any rank's callback on all ranks."""

from __future__ import annotations

import json
import re
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from raynpu.callbacks.base import Callback
from raynpu.callbacks.loading import callback_class
from raynpu.config.arguments import resolved
from raynpu.data.order import derive_seed
from raynpu.data.seeding import seed_globals
from raynpu.distributed.tensor_shard import keep_storage
from raynpu.distributed.torch_private import tensor_version
from raynpu.engines.base import Engine
from raynpu.errors import InputError, RunFailed
from raynpu.storage import Location
from raynpu.tasks.base import Task
from raynpu.training.channel import DriverChannel
from raynpu.training.evaluation import in_eval_mode, publish
from raynpu.training.failures import is_cluster_error

# The limit on a callback's state, which is sent with every snapshot.
MOST_STATE_BYTES = 1 << 20
# The keys that a line of metrics.jsonl has beside its metrics.
_RESERVED = ("step", "time", "event")


@dataclass
class Requests:
    """What the callbacks asked for during one hook."""

    save: bool = False
    stop: bool = False
    # Whether `requires_grad` has changed on some parameter.
    changes_trainable: bool = False


class _ParameterState(NamedTuple):
    """A parameter's state before a hook, for detecting changes."""

    version: int
    data: torch.Tensor
    storage: StorageWeakRef


class RunView:
    """The implementation of the `Run` that callbacks get."""

    def __init__(
        self,
        task: Task,
        engine: Engine,
        channel: DriverChannel,
        folder: Location,
        report: Callable[[dict[str, float]], None],
    ) -> None:
        self._engine = engine
        self._channel = channel
        self._folder = folder
        self._report = report
        self.task = task
        self.model = engine.model
        self.rank = engine.world.rank
        self.step = 0
        self.scoring: dict[str, str] = {}
        self.metrics: dict[str, float] = {}
        self.requests = Requests()
        # Whether ZeRO-3 may have moved the parameters' data during this hook.
        self.has_gathered = False

    def log(self, metrics: Mapping[str, Any]) -> None:
        for name in metrics:
            if not isinstance(name, str) or not name or name in _RESERVED:
                raise ValueError(f"run.log takes names other than {', '.join(_RESERVED)}; it was given {name!r}")
        self._report({name: int(v) if isinstance(v, Integral) else _as_float(v) for name, v in metrics.items()})

    def log_text(self, name: str, text: str) -> None:
        if not re.fullmatch(r"\w[\w-]{0,99}", name):
            raise ValueError(f"run.log_text takes a name of letters, digits, _ and -; it was given {name!r}")
        if self.rank == 0:
            with tempfile.TemporaryDirectory(prefix="raynpu-") as folder:
                Path(folder, "text.txt").write_text(text, encoding="utf-8", errors="backslashreplace")
                publish(self._channel, Path(folder), self._folder, f"{name}/step-{self.step:08d}")

    def infer(self, function: Callable[[nn.Module], Any]) -> Any:
        self.has_gathered = True
        with in_eval_mode(self.model):
            return self._engine.infer(function)

    def weight(self, name: str) -> torch.Tensor:
        self.has_gathered = True
        return self._engine.whole_weight(name)

    def save(self) -> None:
        self.requests.save = True

    def stop(self) -> None:
        self.requests.stop = True


class CallbackRunner:
    """Creates the config's callbacks, calls their hooks, and checks what they do to the model."""

    def __init__(self, view: RunView, engine: Engine, channel: DriverChannel, states: dict[str, str]) -> None:
        """`states` are the callbacks' states from the checkpoint, if the run resumes from one."""
        self._view = view
        self._engine = engine
        self._channel = channel
        self._parameters = dict(engine.model.named_parameters())
        self._hooks = view.task.model_spec.division.hook_agreement(engine.model)
        self._callbacks: dict[str, Callback] = {}
        self._stored_states = states
        seen: Counter[str] = Counter()
        for entry in view.task.config.callbacks:
            cls = callback_class(entry)
            # The key omits the module, so that the state is found after a class moves from a notebook to a file.
            seen[cls.__name__] += 1
            key = cls.__name__ if seen[cls.__name__] == 1 else f"{cls.__name__} {seen[cls.__name__]}"
            with _errors_are_fatal(f"{key}.__init__"):
                self._callbacks[key] = callback = cls(**resolved(entry.arguments))
            if key in states:
                with _errors_are_fatal(f"{key}.load_state_dict"):
                    callback.load_state_dict(json.loads(states[key]))

    def call(self, hook: str, step: int, metrics: dict[str, float]) -> Requests:
        """Calls a hook of each callback, and returns the requests of all ranks. Every rank calls this."""
        view = self._view
        world = self._engine.world
        listening = {key: callback for key, callback in self._callbacks.items() if _has_hook(callback, hook)}
        if not listening:
            return Requests()
        self._channel.mark(f"callbacks' {hook}", slow=True)
        view.step = step
        view.metrics = dict(metrics)
        view.requests = Requests()
        # With this seed, a callback's random choices are the same on every rank and after a resume.
        seed = derive_seed(hook, view.task.config.run.seed, step)
        seed_globals(seed)
        world.accelerator.seed(seed)
        view.has_gathered = False
        before = {
            name: _ParameterState(tensor_version(p), p.data, _storage_of(p)) for name, p in self._parameters.items()
        }
        for key, callback in listening.items():
            with _errors_are_fatal(f"{key}.{hook} at step {step}"):
                getattr(callback, hook)(view)
        self._check_model(hook, before)
        were_trainable = self._engine.trainable_since.keys() & self._parameters.keys()
        own = [view.requests.save, view.requests.stop, self.trainable() != were_trainable]
        sums = world.start_sum(torch.tensor([*own, *self._hooks.own_flags()], dtype=torch.int64)).result()
        self._hooks.agree(sums[len(own) :])
        return Requests(*map(bool, sums[: len(own)]))

    def trainable(self) -> set[str]:
        return {name for name, parameter in self._parameters.items() if parameter.requires_grad}

    def trainable_on_all_ranks(self) -> set[str]:
        """Returns the trainable parameters of the whole model, across pipeline stages. The ranks must agree."""
        own = self.trainable()
        names = list(self._engine.options.roles)
        trainable = set()
        flags = torch.tensor([[name in own, name in self._parameters] for name in names])
        for name, (ranks, holders) in zip(names, self._engine.world.sum_on_host(flags).tolist(), strict=True):
            if 0 < ranks < holders:
                raise RunFailed(f"A callback set requires_grad of {name} on some ranks only. Set it on all of them.")
            if ranks:
                trainable.add(name)
        if not trainable:
            raise RunFailed("A callback has frozen every parameter, so there is nothing left to train.")
        return trainable

    def states(self) -> dict[str, str]:
        """Returns each callback's state as JSON. The stored state of a callback that this job omits is kept."""
        states = dict(self._stored_states)
        for key, callback in self._callbacks.items():
            with _errors_are_fatal(f"{key}.state_dict"):
                states[key] = json.dumps(callback.state_dict())
            if len(states[key]) > MOST_STATE_BYTES:
                raise RunFailed(f"{key}.state_dict is {len(states[key]):,} bytes; the limit is {MOST_STATE_BYTES:,}.")
        return states

    def _check_model(self, hook: str, before: dict[str, _ParameterState]) -> None:
        """Refuses changes to the parameters that the engine would silently lose."""
        now = dict(self._engine.model.named_parameters())
        for name in now | self._parameters:
            if now.get(name) is not self._parameters.get(name):
                raise RunFailed(f"A callback's {hook} added, removed or replaced {name}. Do that in `build_model`.")
        engine = self._engine.options.config.engine
        if engine.stage == 3 and self._view.has_gathered:
            return
        for name, parameter in self._parameters.items():
            is_replaced = _storage_of(parameter) != before[name].storage
            if not is_replaced and tensor_version(parameter) == before[name].version:
                continue
            changed = f"A callback's {hook} changed {name}"
            if hook == "after_training":
                raise RunFailed(f"{changed}, after the last checkpoint. Do that in the last step's after_step.")
            if engine.stage:
                raise RunFailed(f"{changed}, which under ZeRO is a copy of the weight. Set engine.name=ddp or fsdp.")
            if is_replaced and not engine.is_ddp:
                raise RunFailed(f"{changed} by assigning its `.data`, which FSDP drops. Change it in place.")
            if is_replaced:
                keep_storage(parameter, before[name].data)


def _storage_of(parameter: torch.Tensor) -> StorageWeakRef:
    """Identifies a parameter's storage. Unlike a data pointer, this works for a sharded parameter too."""
    return StorageWeakRef(parameter.untyped_storage())


def _has_hook(callback: Callback, hook: str) -> bool:
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)


def _as_float(value: Any) -> float:
    if isinstance(value, torch.Tensor):
        # Under FSDP, a reduction over sharded weights is partial until `full_tensor` is called.
        tensor: Any = value.detach()
        return float(tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor)
    return float(value)


@contextmanager
def _errors_are_fatal(where: str) -> Iterator[None]:
    """Turns a callback's exception into RunFailed, which is not retried: a restart would hit the same bug."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, InputError) or is_cluster_error(error):
            raise
        frames = "".join(traceback.format_tb(error.__traceback__)[2:][-15:])
        raise RunFailed(
            f"The callback {where} raised {type(error).__name__}: {str(error)[:4000]}\n"
            f"Traceback (most recent call last):\n{frames}"
        ) from None
