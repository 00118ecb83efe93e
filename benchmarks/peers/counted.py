"""The peers of the counting benchmark, for torchrun on the emulated NPU."""

import sys
from contextlib import nullcontext

import torch
from torch.nn.parallel import DistributedDataParallel

from benchmarks.counting.counter import count_a_step
from benchmarks.counting.works import (
    CLASSES,
    COUNTED_STEP,
    LORA_RANK,
    MICRO_BATCH,
    MICRO_BATCHES,
    RANKS,
    WARM_UP_LENGTH,
)
from benchmarks.peers.common import batches, bind, language_model, settings


class RandomSamples(torch.utils.data.Dataset):
    drawn = 0

    def __len__(self):
        return COUNTED_STEP * RANKS * MICRO_BATCHES * MICRO_BATCH

    def __getitem__(self, index):
        if job.family == "deeplabv3plus":
            sides = job.length, job.length
            return {"images": torch.randn(3, *sides), "labels": torch.randint(CLASSES, sides)}
        self.drawn += 1
        warms_up = self.drawn <= (COUNTED_STEP - 1) * MICRO_BATCHES * MICRO_BATCH
        tokens = torch.randint(job.model["vocab_size"], (WARM_UP_LENGTH if warms_up else job.length,))
        return {"input_ids": tokens, "labels": tokens}


def build():
    if job.family == "deeplabv3plus":
        from segmentation_models_pytorch import DeepLabV3Plus

        model = DeepLabV3Plus("tu-resnet50", encoder_weights=None, classes=CLASSES)
        return torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
    if not job.lora:
        return language_model(job)
    from peft import LoraConfig, get_peft_model

    return get_peft_model(language_model(job), LoraConfig(r=LORA_RANK, target_modules="all-linear"))


def loss_of(model, batch):
    batch = {name: value.to(device, non_blocking=True) for name, value in batch.items()}
    if "images" in batch:
        return torch.nn.functional.cross_entropy(model(batch["images"]), batch["labels"])
    return model(**batch).loss


def adamw(model):
    return torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], fused=True)


def sharded(model):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    for unit in (*model.model.layers, model):
        fully_shard(unit, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return model


def plain_loop(model):
    is_ddp = job.engine != "fsdp"
    model = DistributedDataParallel(model.to(device), gradient_as_bucket_view=True) if is_ddp else sharded(model)
    optimizer = adamw(model)
    # torch's SyncBN hands CANN its input as it is, and CANN's documents do not list bf16 for that operator.
    dtype = torch.float16 if job.family == "deeplabv3plus" else torch.bfloat16
    for _ in range(COUNTED_STEP):
        for later in reversed(range(MICRO_BATCHES)):
            with model.no_sync() if is_ddp and later else nullcontext():
                with torch.autocast("npu", dtype, enabled=is_ddp):
                    loss = loss_of(model, next(loader))
                (loss / MICRO_BATCHES).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def deepspeed_loop(model):
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {}
    config = {
        "train_micro_batch_size_per_gpu": MICRO_BATCH,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        # Its default bucket, of 1 GB, would be most of the peak.
        "zero_optimization": {"stage": 2, "reduce_bucket_size": model.num_parameters()},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw(model), config=config)
    for _ in range(COUNTED_STEP * MICRO_BATCHES):
        engine.backward(loss_of(engine, next(loader)))
        engine.step()


def veomni():
    """Its models, NPU operators, FSDP2, division of experts, optimizer and clipping, as its trainer calls them."""
    from transformers import AutoConfig
    from veomni.arguments.arguments_types import OpsImplementationConfig
    from veomni.distributed.clip_grad_norm import veomni_clip_grad_norm
    from veomni.distributed.parallel_state import init_parallel_state
    from veomni.distributed.torch_parallelize import build_parallelize_model
    from veomni.models import build_foundation_model
    from veomni.optim import build_optimizer

    init_parallel_state(RANKS, dp_shard_size=RANKS, extra_parallel_sizes=(RANKS if job.engine == "experts" else 1,))
    config = AutoConfig.for_model(job.family, use_cache=False, architectures=["ForCausalLM"], **job.model)
    model = build_foundation_model(
        config, None, "float32", init_device="meta", ops_implementation=OpsImplementationConfig()
    )
    model = build_parallelize_model(model, enable_gradient_checkpointing=False, init_device="meta")
    optimizer = build_optimizer(model, fused=True)
    for step in range(1, COUNTED_STEP + 1):
        for _ in range(MICRO_BATCHES):
            (loss_of(model, next(loader)) / MICRO_BATCHES).backward()
        if step < COUNTED_STEP:
            # The emulator leaves NaN as the gradient of an expert without tokens, which would spoil the routers.
            for weight in model.parameters():
                weight.grad.to_local().nan_to_num_()
        veomni_clip_grad_norm(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()


def swift():
    """ms-swift patches transformers' models for the NPU as it is imported. The loop around them is the plain one."""
    import swift.model  # noqa: F401

    (deepspeed_loop if job.engine == "zero2" else plain_loop)(build())


# The peers pin a transformers that does not import beside the `kernels` package of ours, which they do not use.
sys.modules["kernels"] = None
job = settings()
job.batch = MICRO_BATCH
job.device = "npu"
device = bind(job)
loader = batches(job, RandomSamples(), pin_memory=True)
count_a_step(f"{job.folder}/counts.json")
{"VeOmni": veomni, "ms-swift": swift, "plain loop": lambda: plain_loop(build())}[job.peer]()
