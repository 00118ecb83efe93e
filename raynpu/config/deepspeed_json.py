"""Reads a user's DeepSpeed JSON into raynpu's keys, plus the tuning that DeepSpeed gets as it is."""

from collections.abc import Callable
from typing import Any

from raynpu.config.layers import Tree, flatten, nest
from raynpu.config.text import read_json_object
from raynpu.config.validation import nearest
from raynpu.errors import InputError

_RENAMED = {
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_size",
    "gradient_clipping": "train.grad_clip",
    "zero_optimization.stage": "engine.zero_stage",
    "fp16.loss_scale_window": "engine.loss_scale_window",
    "fp16.hysteresis": "engine.loss_scale_hysteresis",
    "fp16.min_loss_scale": "engine.min_loss_scale",
    "scheduler.params.warmup_max_lr": "optimizer.lr",
    "scheduler.params.warmup_num_steps": "schedule.warmup_steps",
    "scheduler.params.warmup_type": "schedule.warmup_shape",
    "scheduler.params.total_num_steps": "schedule.decay_steps",
    "scheduler.params.cos_min_ratio": "schedule.min_lr_ratio",
} | {
    f"optimizer.params.{name}": f"optimizer.{name}"
    for name in ("lr", "betas", "eps", "weight_decay", "bias_correction")
}
_OFFLOAD = {
    "zero_optimization.offload_optimizer.device": "engine.offload_optimizer",
    "zero_optimization.cpu_offload": "engine.offload_optimizer",
    "zero_optimization.offload_param.device": "engine.offload_parameters",
}
_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_TUNING = {"communication_data_type", "prescale_gradients", "gradient_predivide_factor"} | {
    f"zero_optimization.{name}"
    for name in (
        *("allgather_partitions", "allgather_bucket_size", "overlap_comm", "reduce_scatter", "reduce_bucket_size"),
        *("contiguous_gradients", "round_robin_gradients", "sub_group_size", "use_multi_rank_bucket_allreduce"),
        *("stage3_prefetch_bucket_size", "stage3_param_persistence_threshold", "stage3_model_persistence_threshold"),
        *("stage3_max_live_parameters", "stage3_max_reuse_distance"),
    )
}
# These steer DeepSpeed's own logs, checkpoints and kernels, which raynpu replaces.
_WITHOUT_EFFECT = {
    *("steps_per_print", "wall_clock_breakdown", "dump_state", "memory_breakdown", "zero_allow_untested_optimizer"),
    *("zero_force_ds_cpu_optimizer", "fp16.auto_cast", "optimizer.params.torch_adam"),
    *("zero_optimization.stage3_gather_16bit_weights_on_model_save", "zero_optimization.load_from_fp32_weights"),
}
_READ_TOGETHER = {
    *("gradient_accumulation_steps", "fp16.enabled", "bf16.enabled", "fp16.loss_scale", "fp16.initial_scale_power"),
    *("optimizer.type", "optimizer.params.adam_w_mode", "scheduler.type"),
}
_KNOWN = _RENAMED.keys() | _OFFLOAD.keys() | _TUNING | _WITHOUT_EFFECT | _READ_TOGETHER


class DeepSpeedFile:
    def __init__(self, path: str) -> None:
        self.path = path
        self._given = dict(flatten(read_json_object(path)))
        if not self._given:
            raise InputError(f"{path} holds no settings.")
        self._values = {name: value for name, value in self._given.items() if value not in ("auto", {}, None)}
        for name, value in self._values.items():
            self._check_known(name, value)

    def tuning(self) -> Tree:
        return nest({name: value for name, value in self._values.items() if name in _TUNING})

    def settings(self, user: Tree) -> Tree:
        """The keys that this file sets. One that the user set to another value is refused."""
        chosen = dict(flatten(user))
        found: dict[str, tuple[Any, str]] = {}
        for key, value, source in self._translate(chosen):
            other, origin = found.get(key, (chosen.get(key, value), f"{key}={chosen.get(key)}"))
            if _comparable(key, other) != _comparable(key, value) and other != "auto":
                raise InputError(f"{origin} contradicts {source} in {self.path}. Remove one, or make them agree.")
            found[key] = value, source
        return nest({key: value for key, (value, _) in found.items()})

    def accumulation(self) -> int | None:
        return self._number("gradient_accumulation_steps")

    def _translate(self, chosen: dict[str, Any]) -> list[tuple[str, Any, str]]:
        values = self._values
        found: list[tuple[str, Any, str]] = []

        def take(name: str, key: str, convert: Callable[[Any], Any] = lambda value: value) -> None:
            if name in values:
                found.append((key, convert(values[name]), f"{name}={values[name]}"))

        for name, key in _RENAMED.items():
            take(name, key)
        for name, key in _OFFLOAD.items():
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
        defaults = self._their_defaults()
        found += [(k, v, "DeepSpeed's default") for k, v in defaults.items() if k not in chosen]
        return found + self._precision(chosen.get("engine.precision", "auto")) + self._batch(chosen)

    def _their_defaults(self) -> dict[str, Any]:
        """Where the file names an optimizer or scheduler, what it leaves out means DeepSpeed's default."""
        defaults = {
            "optimizer.params.betas": ("optimizer.type", [0.9, 0.999]),
            "optimizer.params.weight_decay": ("optimizer.type", 0.0),
            "scheduler.params.warmup_type": ("scheduler.type", "log"),
            "scheduler.params.warmup_num_steps": ("scheduler.type", 1000),
        }
        return {
            _RENAMED[name]: value
            for name, (owner, value) in defaults.items()
            if owner in self._values and name not in self._given
        }

    def _precision(self, chosen: str) -> list[tuple[str, Any, str]]:
        switches = {half: self._given.get(f"{half}.enabled") for half in ("fp16", "bf16")}
        for half, switch in switches.items():
            if switch not in (True, False, None, "auto"):
                raise InputError(f'{half}.enabled in {self.path} must be true, false or "auto", not {switch!r}.')
        found = [("engine.precision", half, f"{half}.enabled=true") for half, on in switches.items() if on is True]
        if switches.get(chosen) is False:
            raise InputError(f"engine.precision={chosen} contradicts {chosen}.enabled=false in {self.path}.")
        if not found and chosen == "auto" and False in switches.values() and switches["bf16"] != "auto":
            return [("engine.precision", "fp32", "enabled=false")]
        return found

    def _batch(self, chosen: dict[str, Any]) -> list[tuple[str, Any, str]]:
        """DeepSpeed's rule is batch = micro-batch x accumulation x workers."""
        accumulation, workers = self.accumulation(), chosen.get("cluster.workers")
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

    def _optimizer(self, kind: Any) -> str:
        if str(kind).lower() not in ("adam", "adamw"):
            raise InputError(f"optimizer.type={kind} in {self.path} is not supported. Use Adam or AdamW.")
        # DeepSpeed's Adam decouples weight decay unless told otherwise.
        coupled = str(kind).lower() == "adam" and self._values.get("optimizer.params.adam_w_mode") is False
        return "adam" if coupled else "adamw"

    def _schedule(self, kind: Any) -> str:
        if str(kind) not in _SCHEDULES:
            raise InputError(f"scheduler.type={kind} in {self.path} is not one of {', '.join(_SCHEDULES)}.")
        return _SCHEDULES[kind]

    def _scale_power(self) -> int:
        return min(self._number("fp16.initial_scale_power", least=0) or 0, 64)

    def _number(self, name: str, least: int = 1) -> int | None:
        value = self._values.get(name)
        if value is not None and not (isinstance(value, int | float) and value >= least and value % 1 == 0):
            raise InputError(f'{name} in {self.path} must be a whole number or "auto", not {value!r}.')
        return None if value is None else int(value)

    def _check_known(self, name: str, value: Any) -> None:
        if name.endswith(".device") and name in _OFFLOAD and value not in ("cpu", "none"):
            raise InputError(f'{name}={value} in {self.path}: offload goes to host memory only. Use "cpu".')
        is_offload_tuning = name.startswith(
            ("zero_optimization.offload_optimizer.", "zero_optimization.offload_param.")
        )
        if (
            name not in _KNOWN
            and not is_offload_tuning
            and (value or (nearest(name, _KNOWN) and not name.startswith("scheduler.params.")))
        ):
            raise InputError(f"{name} in {self.path} is not a setting that raynpu supports.{nearest(name, _KNOWN)}")


def _comparable(key: str, value: Any) -> Any:
    if key == "train.grad_clip":
        return value or 0
    return list(value) if isinstance(value, tuple) else value
