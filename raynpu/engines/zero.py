"""Trains with DeepSpeed's ZeRO 1 to 3. Every use of DeepSpeed, its internals included, is in this file."""

import importlib
import inspect
import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from raynpu.accelerators.base import DTYPES
from raynpu.config.environment import hidden_module, scoped_environment
from raynpu.config.layers import Tree, merge
from raynpu.data.loader import MicroBatch
from raynpu.distributed.meta_init import allocate
from raynpu.distributed.tensor_shard import Spread, TensorShard
from raynpu.engines.base import Engine, EngineOptions, LossOf
from raynpu.errors import InputError, RunFailed
from raynpu.parallel.apply import Forward, ParallelModel

T = TypeVar("T")
_BUCKET_ELEMENTS = 50_000_000


class _MasterSlice(NamedTuple):
    """`size` elements of a parameter from its element `start` on, which lie at `offset` in a flat partition."""

    partition: Tensor
    offset: int
    start: int
    size: int


def import_deepspeed(device: str) -> ModuleType:
    """Imports DeepSpeed for this kind of device, without its slow extras or the state of an earlier run."""
    # Left alone, DeepSpeed takes the NPU wherever torch_npu imports.
    os.environ["DS_ACCELERATOR"] = device
    # Most of its import would be MLflow's, for an autotuner that is not used.
    with hidden_module("mlflow"):
        import deepspeed

    # Every engine imports DeepSpeed's Muon, unused here, which would spend seconds loading torch's compiler.
    with scoped_environment({"TORCHDYNAMO_DISABLE": "1"}):
        importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")
    # Finding its usable extensions takes a second, and on a CPU it would then compile one for over a minute.
    deepspeed.ops.__compatible_ops__ = {}
    # torch_npu's flattening would leave a hook on each weight, which warns that its gradient may be wrong.
    zero = deepspeed.runtime.zero.stage_1_and_2
    zero._flatten_dense_tensors = torch.no_grad()(inspect.unwrap(zero._flatten_dense_tensors))
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # It would go on using the process groups of an earlier run in this process.
    deepspeed.comm.comm.cdb = deepspeed.utils.groups._WORLD_GROUP = None
    return deepspeed


class ZeroEngine(Engine):
    can_change_trainable = False

    def __init__(self, parallel: ParallelModel, options: EngineOptions) -> None:
        super().__init__(parallel, options)
        deepspeed = import_deepspeed(options.world.accelerator.kind)
        if options.precision == "fp16" and not deepspeed.get_accelerator().is_fp16_supported():
            raise InputError(f"engine.precision=fp16: DeepSpeed has no fp16 on this {options.world.accelerator.chip}.")
        self._gathered = deepspeed.zero.GatheredParameters
        self._deepspeed_accelerator = deepspeed.get_accelerator()
        self._stage = options.config.engine.stage
        self._frozen_masters: dict[str, tuple[Tensor, Tensor]] = {}
        groups = enumerate(self.optimizer.torch.param_groups)
        self._group_of = {id(parameter): index for index, group in groups for parameter in group["params"]}
        try:
            settings = deepspeed.DeepSpeedConfig(self._settings())._param_dict
        except (ValueError, AssertionError) as error:
            raise InputError(f"DeepSpeed refuses {options.config.engine.deepspeed_config}: {error}") from None
        if self._stage == 3:
            self._partition_one_by_one(deepspeed, settings)
        else:
            allocate(self.model.parameters(), "cpu")
        self._engine, self._zero, _, _ = deepspeed.initialize(
            model=self._wrapper, optimizer=self.optimizer.torch, config=settings
        )
        if self._stage == 3 and options.precision == "fp32":
            self._share_masters()
        self.optimizer.use_partitions(
            {name: self._master_slice(p).partition for name, p in self._trainable_masters().items()}
        )

    def _share_masters(self) -> None:
        """Makes each fp32 master partition share the memory of its working copy, unless offload keeps the two apart."""
        for master, working in zip(
            self._zero.fp32_partitioned_groups_flat, self._zero.fp16_partitioned_groups_flat, strict=True
        ):
            if master.device == working.device:
                master.data = working.data

    def _place_masters(self) -> dict[str, nn.Parameter]:
        """Returns the parameters where they are. DeepSpeed moves the model itself, after casting it."""
        return dict(self.model.named_parameters())

    def _partition_one_by_one(self, deepspeed: ModuleType, settings: Tree) -> None:
        """Partitions the parameters for ZeRO-3 one at a time. DeepSpeed would put the whole model on the device."""
        device = self.world.accelerator.device
        dtype = DTYPES[self.options.precision]
        partitioner = deepspeed.zero.Init(nn.Module(), config_dict_or_path=settings, dtype=dtype)
        for parameter in self.model.parameters():
            allocate([parameter], device)
            parameter.data = parameter.data.to(dtype)
            partitioner._convert_to_zero_parameters([parameter])
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))

    def _settings(self) -> Tree:
        """Returns DeepSpeed's config: raynpu's defaults, then the user's tuning, then the keys that raynpu fixes."""
        options = self.options
        engine = options.config.engine
        # Before stage 3, only gradients pass through the bucket.
        names = self._shapes.keys() - (self._base_weight_names if self._stage < 3 else set())
        total = sum(math.prod(self._shapes[name]) for name in names)
        # DeepSpeed's defaults take no account of the model's size. Its bucket is 2 GB, and ZeRO-3 would gather a
        # billion parameters ahead, and keep them from the forward pass to the backward one.
        bucket = min(total if self._stage < 3 else max(total // 64, 1 << 16), _BUCKET_ELEMENTS)
        on_device = options.world.accelerator.kind != "cpu"
        sizes = {"stage3_prefetch_bucket_size": bucket, "stage3_max_reuse_distance": bucket, "sub_group_size": bucket}
        sizes["stage3_max_live_parameters"] = 4 * bucket
        defaults: Tree = {
            "zero_optimization": {"reduce_bucket_size": bucket, "overlap_comm": on_device and self._stage > 1}
            | (sizes if self._stage == 3 else {})
        }
        if on_device and self._stage < 3:
            # Otherwise every rank receives the whole sum, of which it keeps only its part.
            defaults["zero_optimization"]["use_multi_rank_bucket_allreduce"] = False
        offload = {"offload_optimizer": engine.offload_optimizer, "offload_param": engine.offload_parameters}
        on_host = {name: {"device": "cpu", "pin_memory": on_device} for name, is_on in offload.items() if is_on}
        defaults["zero_optimization"] |= on_host
        ours = {
            "train_micro_batch_size_per_gpu": options.layout.micro_batch_size,
            "gradient_accumulation_steps": options.layout.micro_batches,
            "gradient_clipping": options.config.train.grad_clip or 0.0,
            "zero_optimization": {"stage": self._stage},
            # DeepSpeed's own timer waits for the device twice in a step.
            "timers": {"throughput": {"enabled": False}},
            "zero_allow_untested_optimizer": True,
            # torch's fused Adam runs on the host too, with nothing to compile.
            "zero_force_ds_cpu_optimizer": False,
            # The scale is static to DeepSpeed, and raynpu sets it before each pass.
            "fp16": {"enabled": options.precision == "fp16", "loss_scale": 1.0},
            "bf16": {"enabled": options.precision == "bf16", "check_grad_overflow": True},
        }
        return merge(merge(defaults, options.deepspeed_tuning), ours)

    def forward_backward(self, micro_batches: list[MicroBatch], loss_of: LossOf, loss_scale: float) -> None:
        for micro_batch in micro_batches:
            self._zero.loss_scaler.cur_scale = loss_scale
            # A phase may take another number of micro-batches than DeepSpeed was told.
            self._engine.set_gradient_accumulation_boundary(micro_batch is micro_batches[-1])
            loss = self._engine(partial(loss_of, micro_batch=micro_batch))
            with self._joining_streams_on_the_device():
                self._engine.backward(loss, scale_wrt_gas=False)
            if micro_batch is not micro_batches[-1]:
                # This only counts the micro-batch.
                self._engine.step()

    @contextmanager
    def _joining_streams_on_the_device(self) -> Iterator[None]:
        """Replaces DeepSpeed's `synchronize` by waits between streams, for the enclosed backward pass.

        ZeRO-1 and -2 would join their reduction stream with the main one by making the host wait for the device.
        """
        accelerator = self.world.accelerator
        zero = self._zero
        # With offload it is the host that reads the gradients.
        if accelerator.kind == "cpu" or self._stage == 3 or not zero.overlap_comm or zero.cpu_offload:
            yield
            return
        main = accelerator.module.current_stream()
        reducing = zero.reduction_stream

        def join(*_: object) -> None:
            # A bucket's reduction begins with a join. Within it one is needed only before gradients are freed.
            if accelerator.module.current_stream() != reducing or any(zero.previous_reduced_grads.values()):
                main.wait_stream(reducing)
                reducing.wait_stream(main)

        self._deepspeed_accelerator.synchronize = join
        try:
            yield
        finally:
            del self._deepspeed_accelerator.synchronize

    def step(self, loss_scale: float) -> float:
        self._engine.step()
        return math.inf if self._zero.overflow else float(self._engine.get_global_grad_norm())

    def discard_gradients(self) -> bool:
        overflows = []

        def overflow_anyway(has_overflowed: bool) -> None:
            overflows.append(has_overflowed)
            self._zero.overflow = True

        # Every stage calls this between checking the gradients and deciding whether to drop them.
        self._zero._update_scale = overflow_anyway
        try:
            self._engine.step()
        finally:
            del self._zero._update_scale
        return not overflows[0]

    def infer(self, function: Forward[T]) -> T:
        with torch.no_grad():
            run = partial(self._in_lockstep, function) if self._stage == 3 else function
            # In a list, since ZeRO-3's hooks search any other kind of result for tensors.
            return self._engine(lambda model: [run(model)])[0]

    def close(self) -> None:
        self._engine.destroy()

    def whole_weight(self, name: str) -> Tensor:
        with self._gathered([self._masters[name]]):
            return super().whole_weight(name).float()

    def refresh(self) -> None:
        for master, working in self._frozen_masters.values():
            working.copy_(master)
        if self._stage < 3:
            self._zero.update_lp_params()
            return
        self._zero._partition_all_parameters()
        for index in range(len(self._zero.fp16_groups)):
            self._zero._reassign_or_swap_out_partitioned_parameters(index)

    def optimizer_shards(self) -> list[TensorShard]:
        return [
            shard
            for name in self._trainable_masters()
            for key, state in self.optimizer.state_of(name).items()
            for shard in self._shard_in(f"optimizer/{key}", name, state)
        ]

    def _master_shards(self) -> dict[str, TensorShard]:
        shards = {}
        for name, parameter in self._trainable_masters().items():
            partition = self._master_slice(parameter).partition.detach()
            empty = TensorShard(f"model/{name}", self._shapes[name], partition[:0], spread="sharded")
            shards[name] = next(self._shard_in("model", name, partition), empty)
        return shards

    def _parameter_shards(self, names: list[str]) -> Iterator[TensorShard]:
        for name in names:
            parameter = self._masters[name]
            if name in self.trainable_since:
                yield from self._shard_in("model", name, self._master_slice(parameter).partition)
            else:
                yield self._frozen_shard(name, parameter)

    def _shard_in(self, prefix: str, name: str, flat: Tensor) -> Iterator[TensorShard]:
        """Yields a parameter's shard of `flat`, which is laid out like its master partition, if this rank has one."""
        partition, offset, start, count = self._master_slice(self._masters[name])
        if flat.shape != partition.shape:
            raise RunFailed(f"{prefix}/{name} is not elementwise, so ZeRO cannot shard it. Set engine.name=ddp.")
        if count > 0:
            data = flat.detach().narrow(0, offset, count)
            yield TensorShard(f"{prefix}/{name}", self._shapes[name], data, start, "sharded")

    def _master_slice(self, parameter: Tensor) -> _MasterSlice:
        """Locates this rank's part of a parameter in the flat fp32 master partitions."""
        if self._stage == 3:
            group, offset, _ = self._zero.grad_position[self._zero.get_param_id(parameter)]
            return _MasterSlice(self._zero.fp32_partitioned_groups_flat[group], offset, *self._partition(parameter))
        # DeepSpeed's own map of this, `_hp_mapping`, is wrong under `round_robin_gradients`.
        group = self._group_of[id(parameter)]
        size = int(self._zero.partition_size[group])
        position = parameter.storage_offset() - self._zero.bit16_groups_flat[group].storage_offset()
        offset = position - self.world.dp_rank * size
        start = max(-offset, 0)
        stop = min(size - offset, parameter.numel())
        return _MasterSlice(self._zero.single_partition_of_fp32_groups[group], max(offset, 0), start, stop - start)

    def _frozen_shard(self, name: str, parameter: Any) -> TensorShard:
        """Returns the shard of a frozen parameter.

        DeepSpeed keeps no fp32 master of it, so in half precision one is kept on the host, to be saved.
        """
        start, count = self._partition(parameter) if self._stage == 3 else (0, 0)
        working: Tensor = parameter.ds_tensor.detach()[:count] if self._stage == 3 else parameter.detach()
        if working.dtype != torch.float32 and name not in self._frozen_masters and name not in self._base_weight_names:
            self._frozen_masters[name] = working.to("cpu", torch.float32), working
        master = self._frozen_masters.get(name, [working])[0]
        spread: Spread = "sharded" if self._stage == 3 else "replicated"
        return TensorShard(f"model/{name}", self._shapes[name], master, start, spread)

    def _partition(self, parameter: Any) -> tuple[int, int]:
        """Returns the start and length of this rank's ZeRO-3 partition of a parameter, without its padding."""
        size = parameter.partition_numel()
        start = min(self.world.dp_rank * size, parameter.ds_numel)
        return start, min(size, parameter.ds_numel - start)
