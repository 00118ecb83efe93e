"""The peers of the counting benchmark, for torchrun on the emulated NPU: a plain loop on each engine, and Trainer."""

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
    for _ in range(COUNTED_STEP):
        for later in reversed(range(MICRO_BATCHES)):
            with model.no_sync() if is_ddp and later else nullcontext():
                with torch.autocast("npu", torch.bfloat16, enabled=is_ddp):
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


def trainer(model):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        job.folder,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=MICRO_BATCHES,
        max_steps=COUNTED_STEP,
        optim="adamw_torch_fused",
        bf16=True,
        ddp_find_unused_parameters=False,
        logging_nan_inf_filter=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    Trainer(model, arguments, train_dataset=RandomSamples()).train()


job = settings()
job.batch, job.device = MICRO_BATCH, "npu"
device = bind(job)
loader = batches(job, RandomSamples(), pin_memory=True)
count_a_step(f"{job.folder}/counts.json")
{"Trainer": trainer, "plain DeepSpeed": deepspeed_loop, "plain loop": plain_loop}[job.peer](build())
