"""Translates a user's DeepSpeed JSON file into raynpu's keys, and into tuning options for DeepSpeed itself."""

from collections.abc import Callable
from typing import Any

from raynpu.config.deepspeed_keys import OFFLOAD, RENAMED, TUNING, check_keys, read_keys
from raynpu.config.layers import Tree, flatten, nest
from raynpu.config.schema import Config
from raynpu.errors import InputError

_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
# DeepSpeed takes any of torch's optimizers by name. These are those that raynpu has, with torch's default rates.
_TORCH_RATES = {"sgd": 1e-3, "rmsprop": 1e-2, "adadelta": 1.0}
# A config key, its value, and the entry of the file that it comes from.
_Setting = tuple[str, object, str]


class DeepSpeedFile:
    """A DeepSpeed config file. Reading it refuses any feature that raynpu lacks."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._given = read_keys(path)
        if not self._given:
            raise InputError(f"{path} holds no settings.")
        self._values = {name: value for name, value in self._given.items() if value not in ("auto", {}, None)}
        self._ignored = check_keys(self._values, path)
        if "scheduler.params.warmup_max_lr" in self._values:
            # The scheduler overwrites the optimizer's rate.
            self._values.pop("optimizer.params.lr", None)

    def tuning(self) -> Tree:
        """Returns the options that are passed to DeepSpeed unchanged."""
        pinning = {f"zero_optimization.offload_{part}.pin_memory" for part in ("optimizer", "param")}
        passed = TUNING | {name for name in pinning if self._values.get(name.replace("pin_memory", "device")) == "cpu"}
        return nest({name: value for name, value in self._values.items() if name in passed})

    def assumptions(self, config: Config) -> list[str]:
        """Returns notes on the keys that the file omits, where raynpu's default differs from DeepSpeed's."""
        engine = config.engine
        optimizer = config.optimizer
        schedule = config.schedule
        train = config.train
        micro = self._number("train_micro_batch_size_per_gpu")
        workers = config.cluster.workers
        batch = micro * workers if micro and isinstance(workers, int) else f"{micro or 'a micro-batch'} for each worker"
        scheduler = self._values.get("scheduler.type")
        # DeepSpeed's keys, whether they apply, raynpu's key, raynpu's value and DeepSpeed's default.
        cases = [
            ("train_batch_size gradient_accumulation_steps", True, "train.batch_size", train.batch_size, batch),
            ("gradient_clipping", True, "train.grad_clip", train.grad_clip, 1.0),
            ("fp16.enabled bf16.enabled", True, "engine.precision", engine.precision, "fp32"),
            (
                "fp16.hysteresis",
                engine.precision == "fp16",
                "engine.loss_scale_hysteresis",
                engine.loss_scale_hysteresis,
                2,
            ),
            ("optimizer.type", True, "optimizer.name", optimizer.name, "the script's"),
            ("scheduler.type", True, "schedule.name", schedule.name, "constant"),
            ("scheduler.params.warmup_max_lr", scheduler == "WarmupDecayLR", "optimizer.lr", optimizer.lr, 1e-3),
            (
                "scheduler.params.cos_min_ratio",
                scheduler == "WarmupCosineLR",
                "schedule.min_lr_ratio",
                getattr(schedule, "min_lr_ratio", 0),
                1e-4,
            ),
        ]
        notes = [
            f"{self.path} has no {' or '.join(names.split())}, so {key}={ours} is assumed. DeepSpeed takes {theirs}."
            for names, matters, key, ours, theirs in cases
            if matters and ours != theirs and not self._given.keys() & names.split()
        ]
        if self._values.get("optimizer.params.weight_decay"):
            notes.append("Norms and biases are assumed not to decay. DeepSpeed decays whatever the script hands it.")
        if engine.stage and "zero_optimization.reduce_bucket_size" not in self._given:
            notes.append(f"{self.path} has no reduce_bucket_size, so one that suits the model is assumed, not 5e8.")
        if self._values.get("tensorboard.enabled"):
            notes.append(f"The TensorBoard files that {self.path} asks for go to tensorboard/ in the run folder.")
        return notes + [f"{name} in {self.path} means nothing to DeepSpeed, and is ignored." for name in self._ignored]

    def settings(self, user: Tree, stored: Tree | None = None) -> Tree:
        """Returns the config keys that this file sets. Refuses a key that the user set to another value.

        What the file only implies does not override a run's `stored` config.
        """
        chosen = dict(flatten(user))
        found: dict[str, tuple[object, str]] = {}
        for key, value, source in self._translate(chosen, dict(flatten(stored or {}))):
            other, origin = found.get(key, (chosen.get(key, value), f"{key}={chosen.get(key)}"))
            if _comparable(key, other) != _comparable(key, value) and other != "auto":
                raise InputError(f"{origin} contradicts {source} in {self.path}. Remove one, or make them agree.")
            found[key] = value, source
        return nest({key: value for key, (value, _) in found.items()})

    def accumulation(self) -> int | None:
        return self._number("gradient_accumulation_steps")

    def _translate(self, chosen: Tree, stored: Tree) -> list[_Setting]:
        """Returns the key, value and origin of each setting. `chosen` holds the user's keys, flattened."""
        values = self._values
        found: list[_Setting] = []

        def take(name: str, key: str, convert: Callable[[Any], Any] = lambda value: value) -> None:
            if name in values:
                found.append((key, convert(values[name]), f"{name}={values[name]}"))

        for name, key in RENAMED.items():
            take(name, key)
        for name, key in OFFLOAD.items():
            # DeepSpeed ignores `offload_param` before stage 3, and shared files rely on that.
            if key == "engine.offload_optimizer" or values.get("zero_optimization.stage", 3) == 3:
                take(name, key, lambda value: value in ("cpu", True))
        if "zero_optimization.stage" not in self._given:
            found.append(("engine.zero_stage", 0, "the absence of zero_optimization.stage"))
        if values.get("zero_optimization.stage"):
            take("zero_optimization.stage", "engine.name", lambda _: "deepspeed")
        elif "engine.name" not in chosen:
            found.append(("engine.name", "deepspeed", "engine.deepspeed_config"))
        take("fp16.loss_scale", "engine.loss_scale", lambda scale: scale or "dynamic")
        take("fp16.initial_scale_power", "engine.initial_loss_scale", lambda _: 2.0 ** self._scale_power())
        take("optimizer.type", "optimizer.name", self._optimizer)
        take("scheduler.type", "schedule.name", self._schedule)
        if values.get("tensorboard.enabled") and "log.tensorboard" not in chosen:
            take("tensorboard.enabled", "log.tensorboard", bool)
        if least := values.get("scheduler.params.warmup_min_lr"):
            given = (stored | chosen).get("optimizer.lr", 1e-3)
            peak = next((value for key, value, _ in found if key == "optimizer.lr"), given)
            if not (isinstance(least, int | float) and isinstance(peak, int | float) and 0 < least <= peak):
                raise InputError(f"warmup_min_lr in {self.path} must be a number up to the peak rate, {peak}.")
            take("scheduler.params.warmup_min_lr", "schedule.warmup_start", lambda _: least / peak)
            if values.get("scheduler.type") == "WarmupDecayLR":
                take("scheduler.params.warmup_min_lr", "schedule.min_lr_ratio", lambda _: least / peak)
        defaults = self._deepspeed_defaults()
        found += [(k, v, "DeepSpeed's default") for k, v in defaults.items() if k not in chosen | stored]
        precision = (stored | chosen).get("engine.precision", "auto")
        return found + self._precision(precision) + self._batch(chosen)

    def _deepspeed_defaults(self) -> dict[str, object]:
        """Returns DeepSpeed's defaults for what the file omits from an optimizer or a scheduler that it names."""
        kind = str(self._values.get("optimizer.type")).lower()
        own: dict[str, tuple[str, object]] = {"optimizer.params.betas": ("optimizer.type", [0.9, 0.999])}
        if kind in _TORCH_RATES:
            has_rate = "scheduler.params.warmup_max_lr" in self._given
            own = {} if has_rate else {"optimizer.params.lr": ("optimizer.type", _TORCH_RATES[kind])}
        defaults = own | {
            "optimizer.params.weight_decay": ("optimizer.type", 0.0),
            "scheduler.params.warmup_type": ("scheduler.type", "log"),
            "scheduler.params.warmup_num_steps": ("scheduler.type", 1000),
        }
        return {
            RENAMED[name]: value
            for name, (owner, value) in defaults.items()
            if owner in self._values and name not in self._given
        }

    def _precision(self, chosen: str) -> list[_Setting]:
        switches = {half: self._given.get(f"{half}.enabled") for half in ("fp16", "bf16")}
        for half, switch in switches.items():
            if switch not in (True, False, None, "auto"):
                raise InputError(f'{half}.enabled in {self.path} must be true, false or "auto", not {switch!r}.')
        found: list[_Setting] = [
            ("engine.precision", half, f"{half}.enabled=true") for half, on in switches.items() if on is True
        ]
        if switches.get(chosen) is False:
            raise InputError(f"engine.precision={chosen} contradicts {chosen}.enabled=false in {self.path}.")
        if not found and chosen == "auto" and False in switches.values() and switches["bf16"] != "auto":
            return [("engine.precision", "fp32", "enabled=false")]
        return found

    def _batch(self, chosen: dict[str, object]) -> list[_Setting]:
        """Derives the batch or micro-batch size from DeepSpeed's rule: batch = micro-batch x accumulation x workers."""
        accumulation = self.accumulation()
        workers = chosen.get("cluster.workers")
        if accumulation is None:
            return []
        batch = self._number("train_batch_size") or chosen.get("train.batch_size")
        micro = self._number("train_micro_batch_size_per_gpu") or chosen.get("train.micro_batch_size")
        if isinstance(batch, int) and isinstance(micro, int) and not isinstance(workers, int):
            return []
        source = f"gradient_accumulation_steps={accumulation} on {workers} workers"
        if isinstance(workers, int) and isinstance(micro, int):
            return [("train.batch_size", micro * accumulation * workers, f"{source} with a micro-batch of {micro}")]
        if isinstance(workers, int) and workers > 0 and isinstance(batch, int):
            return [("train.micro_batch_size", -(-batch // (accumulation * workers)), source)]
        raise InputError(
            f"gradient_accumulation_steps={accumulation} in {self.path} makes the batch depend on the cluster.\n"
            'Set cluster.workers and train.batch_size or train.micro_batch_size, or make it "auto".'
        )

    def _optimizer(self, kind: object) -> str:
        if str(kind).lower() in _TORCH_RATES:
            return str(kind).lower()
        if str(kind).lower() not in ("adam", "adamw"):
            choices = "Adam, AdamW, SGD, RMSprop or Adadelta"
            raise InputError(f"optimizer.type={kind} in {self.path} is not supported. Use {choices}.")
        # DeepSpeed's Adam decouples weight decay unless told otherwise.
        coupled = str(kind).lower() == "adam" and self._values.get("optimizer.params.adam_w_mode") is False
        return "adam" if coupled else "adamw"

    def _schedule(self, kind: object) -> str:
        if str(kind) not in _SCHEDULES:
            raise InputError(f"scheduler.type={kind} in {self.path} is not one of {', '.join(_SCHEDULES)}.")
        return _SCHEDULES[str(kind)]

    def _scale_power(self) -> int:
        return min(self._number("fp16.initial_scale_power", least=0) or 0, 64)

    def _number(self, name: str, least: int = 1) -> int | None:
        value = self._values.get(name)
        if value is not None and not (isinstance(value, int | float) and value >= least and value % 1 == 0):
            raise InputError(f'{name} in {self.path} must be a whole number or "auto", not {value!r}.')
        return None if value is None else int(value)


def _comparable(key: str, value: object) -> object:
    if key == "train.grad_clip":
        return value or 0
    return list(value) if isinstance(value, tuple) else value
