"""Converts GPT-NeoX's data, batch, optimizer, precision and interval arguments to raynpu settings."""

from raynpu.config.layers import Tree
from raynpu.errors import InputError
from raynpu.importers.neox.arguments import Arguments


def data_settings(neox: Arguments, overrides: Tree, notes: list[str]) -> Tree:
    if neox.data_path and (neox.train_data_paths or neox.valid_data_paths):
        raise InputError("Set data_path or train_data_paths and valid_data_paths, not both. GPT-NeoX refuses that too.")
    train = neox.data_path or _corpora(neox.train_data_paths, neox.train_data_weights)
    if train is None and "data.train" not in overrides:
        notes.append("No data is named. Set data.train.")
    notes.append("The order of samples, and where a split is cut, differ from NeoX's.")
    data = {
        "train": train,
        "val": _corpora(neox.valid_data_paths, None),
        "split": neox.split.replace(" ", "") if neox.data_path or (not train and not neox.valid_data_paths) else None,
        "tokenizer": None if "data.tokenizer" in overrides else _tokenizer(neox, notes),
        "seq_len": neox.seq_length,
    }
    return {"data": data}


def _corpora(paths: list[str] | None, weights: list[float] | None) -> str | list[Tree] | None:
    """Returns a single path as it is, and several as a weighted mixture without the paths of weight zero."""
    if not paths:
        return None
    if weights and len(weights) != len(paths):
        raise InputError(f"train_data_weights has {len(weights)} weights for {len(paths)} train_data_paths.")
    if len(paths) == 1:
        return paths[0]
    pairs = zip(paths, weights or [1.0] * len(paths), strict=True)
    return [{"path": path, "weight": weight} for path, weight in pairs if weight]


def _tokenizer(neox: Arguments, notes: list[str]) -> str | None:
    kind = neox.tokenizer_type.lower()
    file = neox.vocab_file
    if kind not in ("gpt2bpetokenizer", "hftokenizer", "hfgpt2tokenizer"):
        raise InputError(f"tokenizer_type={neox.tokenizer_type} is not read. Add data.tokenizer=NAME_OR_FOLDER.")
    if file is None:
        notes.append("No tokenizer is named. Set data.tokenizer; Pythia's is EleutherAI/pythia-70m.")
    elif kind == "gpt2bpetokenizer" and not (
        file.endswith("vocab.json") and neox.merge_file == file.removesuffix("vocab.json") + "merges.txt"
    ):
        raise InputError(
            "vocab_file and merge_file must be Xvocab.json and Xmerges.txt. Rename them, or add data.tokenizer."
        )
    return file


def training_settings(neox: Arguments, devices: int, overrides: Tree, notes: list[str]) -> Tree:
    if neox.load not in (None, neox.save):
        raise InputError(
            f"load={neox.load} names a NeoX checkpoint, which raynpu does not read.\n"
            "Convert it with NeoX's tools/ckpts/convert_neox_to_hf.py, remove `load`, and set train.init_from."
        )
    batch_size = _batch_size(neox, devices, notes)
    lacking = {"train.steps": neox.train_iters, "train.batch_size": batch_size}
    if unset := [name for name, value in lacking.items() if value is None and name not in overrides]:
        notes.append(f"The files do not say how to train. Set {' and '.join(unset)}, or also name the training file.")
    scored = neox.eval_iters * batch_size if batch_size else None
    return {
        "run": {"storage": neox.save, "seed": neox.seed},
        "cluster.workers": devices,
        "engine": _engine(neox, overrides, notes),
        "train": {
            "steps": neox.train_iters,
            "batch_size": batch_size,
            "micro_batch_size": neox.train_micro_batch_size_per_gpu,
            "grad_clip": neox.gradient_clipping,
            "loader_workers": neox.num_workers,
        },
        "optimizer": _optimizer(neox, overrides),
        "schedule": _schedule(neox, overrides),
        "eval": {"every": neox.eval_interval, "max_samples": scored} if neox.eval_iters else {"enabled": False},
        "checkpoint": {
            "every": neox.checkpoint_factor or 0,
            "at": [step for step in neox.extra_save_iters or [] if step] or None,
            "keep": neox.keep_last_n_checkpoints,
        },
        "log.every": neox.log_interval,
    }


def _batch_size(neox: Arguments, devices: int, notes: list[str]) -> int | None:
    """Returns the global batch size, or None if the files give none. Raises InputError if it contradicts `devices`."""
    if neox.global_num_gpus not in (None, devices):
        raise InputError(f"global_num_gpus={neox.global_num_gpus} contradicts --devices {devices}.")
    stages = max(neox.pipe_parallel_size, 1)
    data_parallel_size, rest = divmod(devices, stages * neox.model_parallel_size)
    if rest:
        sizes = f"pipe_parallel_size={stages} times model_parallel_size={neox.model_parallel_size}"
        raise InputError(f"--devices {devices} is not a multiple of {sizes}.")
    micro = neox.train_micro_batch_size_per_gpu
    accumulation = neox.gradient_accumulation_steps
    product = micro * (accumulation or 1) * data_parallel_size if micro else None
    if product and accumulation and neox.train_batch_size not in (None, product):
        raise InputError(f"train_batch_size={neox.train_batch_size}, and --devices {devices} gives {product}.")
    return neox.train_batch_size or product


def _engine(neox: Arguments, overrides: Tree, notes: list[str]) -> Tree:
    signs = {
        "fp16": neox.fp16 or neox.precision == "fp16",
        "bf16": neox.bf16 or "bfloat16" in (neox.precision, neox.fp16_type),
        "fp32": neox.precision == "fp32",
    }
    named = [precision for precision, is_named in signs.items() if is_named] or ["fp32"]
    if len(named) > 1 and "engine.precision" not in overrides:
        raise InputError(f"The files ask for both {' and '.join(named)}. Choose one: engine.precision={named[1]}.")
    precision = overrides.get("engine.precision", named[0])
    stage = overrides.get("engine.zero_stage", neox.zero_stage)
    scaling = {
        "loss_scale": neox.loss_scale or "dynamic",
        "initial_loss_scale": 2**neox.initial_scale_power,
        "min_loss_scale": neox.min_loss_scale,
        "loss_scale_window": neox.loss_scale_window,
        "loss_scale_hysteresis": neox.hysteresis,
    }
    return {
        **_layout(neox, stage, notes),
        "precision": precision,
        "activation_checkpointing": neox.checkpoint_activations,
        **(scaling if precision == "fp16" else {}),
    }


def _layout(neox: Arguments, stage: int, notes: list[str]) -> Tree:
    """Returns the engine and its sharding settings: FSDP for tensor parallelism, otherwise ZeRO or DDP."""
    offload = {
        "offload_optimizer": bool(stage) and (neox.cpu_offload or neox.optimizer_device == "cpu"),
        "offload_parameters": stage == 3 and neox.parameter_device == "cpu",
    }
    if neox.model_parallel_size > 1:
        dropped = " and offload" if any(offload.values()) else ""
        notes.append(f"model_parallel_size needs engine.name=fsdp, which takes the place of ZeRO{dropped}.")
        return {"name": "fsdp", "tensor_parallel": neox.model_parallel_size}
    chosen = {name: True for name, is_on in offload.items() if is_on}
    if stage:
        return {"name": "deepspeed", "zero_stage": stage, **chosen}
    return {"name": "ddp"}


def with_pipeline(engine: Tree, neox: Arguments, family: str, notes: list[str]) -> Tree:
    """Returns the `engine` section with NeoX's pipeline stages added, which replaces ZeRO or DDP by FSDP."""
    if neox.pipe_parallel_size <= 1:
        return engine
    if family == "gpt2":
        notes.append(
            "pipe_parallel_size only sets the batch, since a gpt2 model takes no pipeline. Use engine.name=fsdp."
        )
        return engine
    of_zero = ("zero_stage", "offload_optimizer", "offload_parameters")
    if engine["name"] == "deepspeed":
        dropped = " and offload" if engine.keys() & of_zero[1:] else ""
        notes.append(f"pipe_parallel_size needs engine.name=fsdp, which takes the place of ZeRO{dropped}.")
    kept = {name: value for name, value in engine.items() if name not in of_zero}
    return kept | {"name": "fsdp", "pipeline_parallel": neox.pipe_parallel_size}


def _optimizer(neox: Arguments, overrides: Tree) -> Tree:
    kind = neox.optimizer_type.lower()
    common = {"lr": neox.lr, "weight_decay": neox.weight_decay}
    # NeoX's Adam applies decoupled weight decay, as AdamW does.
    if kind in ("adam", "adamw"):
        return {"name": "adamw", **common, "betas": list(neox.betas), "eps": neox.eps}
    if kind == "sgd":
        return {"name": "sgd", **common, "momentum": neox.momentum}
    if "optimizer.name" not in overrides:
        raise InputError(f"raynpu has no optimizer.type={neox.optimizer_type}. Add optimizer.name=adamw to use that.")
    return common


def _schedule(neox: Arguments, overrides: Tree) -> Tree:
    length = neox.lr_decay_iters or neox.train_iters or overrides.get("train.steps")
    warmup = int(neox.warmup * length) if isinstance(length, int) else None
    if neox.min_lr > neox.lr:
        raise InputError(f"min_lr={neox.min_lr} is above optimizer.params.lr={neox.lr}.")
    decay = {"decay_steps": neox.lr_decay_iters, "min_lr_ratio": round(neox.min_lr / (neox.lr or 1), 12)}
    return {"name": neox.lr_decay_style, "warmup_steps": warmup, **({} if neox.lr_decay_style == "constant" else decay)}
