"""Parses a DeepSpeed file, and classifies its keys: translated, passed on, without effect, or refused."""

import difflib
from typing import Any

import hjson

from raynpu.config.layers import flatten
from raynpu.config.text import check_size, read_text
from raynpu.config.validation import nearest
from raynpu.errors import InputError


def _under(block: str, names: str) -> set[str]:
    return {f"{block}.{name}" for name in names.split()}


RENAMED = {
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_size",
    "gradient_clipping": "train.grad_clip",
    "zero_optimization.stage": "engine.zero_stage",
    "fp16.loss_scale_window": "engine.loss_scale_window",
    "fp16.hysteresis": "engine.loss_scale_hysteresis",
    "fp16.min_loss_scale": "engine.min_loss_scale",
    "scheduler.params.warmup_max_lr": "optimizer.lr",
    "scheduler.params.warmup_min_ratio": "schedule.warmup_start",
    "scheduler.params.warmup_num_steps": "schedule.warmup_steps",
    "scheduler.params.warmup_type": "schedule.warmup_shape",
    "scheduler.params.total_num_steps": "schedule.decay_steps",
    "scheduler.params.cos_min_ratio": "schedule.min_lr_ratio",
} | {
    f"optimizer.params.{name}": f"optimizer.{name}"
    for name in ("lr", "betas", "eps", "weight_decay", "bias_correction", "momentum", "nesterov", "alpha", "rho")
}
OFFLOAD = {
    "zero_optimization.offload_optimizer.device": "engine.offload_optimizer",
    "zero_optimization.cpu_offload": "engine.offload_optimizer",
    "zero_optimization.offload_param.device": "engine.offload_parameters",
    "zero_optimization.cpu_offload_param": "engine.offload_parameters",
}
# DeepSpeed takes these with or without `stage3_`.
_STAGE_3 = (
    "prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters "
    "max_reuse_distance module_granularity_threshold use_all_reduce_for_fetch_params allgather_sequential"
)
TUNING = {"communication_data_type", "prescale_gradients", "gradient_predivide_factor"} | _under(
    "zero_optimization",
    "allgather_partitions allgather_bucket_size overlap_comm reduce_scatter reduce_bucket_size contiguous_gradients "
    "round_robin_gradients sub_group_size use_multi_rank_bucket_allreduce memory_efficient_linear "
    "leaf_module.classes leaf_module.names leaf_module.name_suffixes "
    + " ".join(f"stage3_{name}" for name in _STAGE_3.split()),
)
_READ_TOGETHER = {
    *("gradient_accumulation_steps", "fp16.enabled", "bf16.enabled", "fp16.loss_scale", "fp16.initial_scale_power"),
    *("optimizer.type", "optimizer.params.adam_w_mode", "scheduler.type", "scheduler.params.warmup_min_lr"),
    "tensorboard.enabled",
}
# These steer DeepSpeed's own logs, checkpoints, loader and kernels, which raynpu replaces.
_WITHOUT_EFFECT = {
    *("steps_per_print", "wall_clock_breakdown", "dump_state", "memory_breakdown", "zero_allow_untested_optimizer"),
    *("zero_force_ds_cpu_optimizer", "disable_allgather", "disable_python_gc", "dataloader_drop_last", "log_level"),
    *("seq_parallel_communication_data_type", "use_data_before_expert_parallel", "fp16.auto_cast"),
    *("optimizer.legacy_fusion", "data_types.keep_in_fp32_modules"),
    *_under("optimizer.params", "torch_adam fused foreach set_grad_none fp32_optimizer_states"),
    *_under("bf16", "immediate_grad_update check_grad_overflow auto_cast loss_scale initial_scale_power"),
    *_under("bf16", "loss_scale_window hysteresis consecutive_hysteresis min_loss_scale"),
    *_under(
        "zero_optimization",
        "stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save load_from_fp32_weights "
        "gather_16bit_weights_on_model_save elastic_checkpoint ignore_unused_parameters legacy_stage1 "
        "cpu_offload_use_pin_memory pipeline_loading_checkpoint override_module_apply log_trace_cache_warnings "
        "enable_sanity_checks save_muon_momentum_buffer_in_memory compute_grad_norm parameter_alignment "
        "retain_gpu_grad_partition_until_step",
    ),
}
# Whole blocks that are taken, apart from their keys in `_OFF`.
_OPEN_BLOCKS = (
    *("checkpoint.", "aio.", "timers.", "tensorboard.", "activation_checkpointing.", "pipeline.", "compile."),
    *(
        "tensor_parallel.",
        "expert_parallel.",
        "zero_optimization.offload_optimizer.",
        "zero_optimization.offload_param.",
    ),
)
# Features that raynpu lacks, each with the values that leave it off.
_OFF: dict[str, tuple[object, ...]] = {
    "zero_optimization.zero_hpz_partition_size": (0, 1),
    "zero_optimization.mics_shard_size": (-1, 0),
    "zero_optimization.offload_optimizer.ratio": (1,),
    "tensor_parallel.autotp_size": (0, 1),
    "expert_parallel.autoep_size": (0, 1),
    "pipeline.stages": (1,),
    "sequence_parallel_size": (0, 1),
    "gradient_allreduce_op": ("mean",),
    "managed_gradient_accumulation": (True,),
    "scheduler.params.last_batch_iteration": (-1,),
} | dict.fromkeys(
    [
        *("zero_optimization.offload_optimizer.super_offload", "compile.deepcompile", "sparse_gradients"),
        *("graph_harvesting", "activation_checkpointing.partition_activations"),
        "activation_checkpointing.cpu_checkpointing",
    ],
    (False,),
)
# DeepSpeed reads these blocks, so what raynpu does not know in them is a feature or a mistake.
_CLOSED_BLOCKS = ("zero_optimization", "fp16", "bf16", "optimizer", "scheduler", "data_types", "sparse_attention")
# Features that raynpu lacks, as blocks that do nothing until something in them is `enabled`.
_SWITCHED_BLOCKS = (
    *("flops_profiler", "comms_logger", "wandb", "comet", "csv_monitor", "autotuning", "hybrid_engine", "amp"),
    *("torch_autocast", "data_efficiency", "curriculum_learning", "progressive_layer_drop", "elasticity", "nebula"),
    *("datastates", "eigenvalue", "quantize_training", "compression_training", "weight_quantization", "quantization"),
)
_KNOWN = RENAMED.keys() | OFFLOAD.keys() | TUNING | _WITHOUT_EFFECT | _READ_TOGETHER


def read_keys(path: str) -> dict[str, Any]:
    """Returns the file's settings by dotted name, with one spelling for each key.

    Like DeepSpeed, it parses Hjson, which allows comments and trailing commas.
    """
    try:
        tree = hjson.loads(read_text(path), object_pairs_hook=dict)
    except (ValueError, RecursionError, OverflowError, IndexError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    check_size(tree, path)
    if not isinstance(tree, dict):
        raise InputError(f"{path} must hold one JSON object.")
    if isinstance(is_on := tree.get("zero_optimization"), bool):
        tree["zero_optimization"] = {"stage": int(is_on)}
    if "bfloat16" in tree:
        tree.setdefault("bf16", tree.pop("bfloat16"))
    spellings = {f"zero_optimization.{name}": f"zero_optimization.stage3_{name}" for name in _STAGE_3.split()}
    return {spellings.get(name, name): value for name, value in flatten(tree)}


def check_keys(values: dict[str, object], path: str) -> list[str]:
    """Refuses a feature that raynpu lacks. Returns the keys that DeepSpeed does not know either, and so ignores."""
    ignored: list[str] = []
    for name, value in values.items():
        block = name.partition(".")[0]
        if name.endswith(".device") and name in OFFLOAD and value not in ("cpu", "none"):
            raise InputError(f'{name}={value} in {path}: offload goes to host memory only. Use "cpu".')
        if name in _OFF or block in _SWITCHED_BLOCKS:
            if _is_on(name, values):
                raise InputError(f"{name}={value} in {path} switches on a feature that raynpu lacks. Take it out.")
        elif name not in _KNOWN and not name.startswith(_OPEN_BLOCKS) and not _restates_the_default(name, values):
            is_typo = difflib.get_close_matches(name, _KNOWN, n=1, cutoff=0.9 if "." not in name else 0.95)
            if is_typo or (value and block in _CLOSED_BLOCKS):
                raise InputError(f"{name} in {path} is not a setting that raynpu supports.{nearest(name, _KNOWN)}")
            if block not in _CLOSED_BLOCKS and block not in ignored:
                ignored.append(block)
    return ignored


def _is_on(name: str, values: dict[str, object]) -> bool:
    """Returns whether the key switches on a feature that raynpu lacks."""
    if name in _OFF:
        device = f"{name.rpartition('.')[0]}.device"
        return values[name] not in _OFF[name] and (device not in OFFLOAD or values.get(device) == "cpu")
    is_block_on = values.get(f"{name.partition('.')[0]}.enabled", True)
    return bool(name.endswith("enabled") and values[name] and is_block_on)


def _restates_the_default(name: str, values: dict[str, object]) -> bool:
    """Returns whether a key has no effect: it is in a disabled precision's block, or repeats the dtype in use."""
    block = name.partition(".")[0]
    if block in ("fp16", "bf16"):
        return values.get(f"{block}.enabled") is False
    precision = next((half for half in ("fp16", "bf16") if values.get(f"{half}.enabled") is True), "fp32")
    return name in _under("data_types", "grad_accum_dtype param_dtype") and values[name] == precision
