"""TRL's SFTTrainer with LoRA and packing, in one process."""

import json

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

from benchmarks.peers.common import append, log, settings


class Log(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            log(job, state.global_step, logs["loss"])


class Counting(SFTTrainer):
    def training_step(self, model, inputs, *arguments, **options):
        targets = int((inputs["labels"][:, 1:] != -100).sum())
        append(f"{job.folder}/metrics.jsonl", step=self.state.global_step + 1, targets=targets)
        return super().training_step(model, inputs, *arguments, **options)


job = settings()
with open(job.text) as file:
    conversations = [json.loads(line)["messages"] for line in file]
arguments = SFTConfig(
    job.folder,
    max_length=job.seq_len,
    packing=True,
    per_device_train_batch_size=1,
    max_steps=job.steps,
    learning_rate=job.lr,
    optim="adamw_torch_fused",
    use_cpu=True,
    bf16=False,
    gradient_checkpointing=False,
    logging_steps=job.log_every,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
Counting(
    AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32),
    arguments,
    # The template does not mark the assistant's turns, so they are given as completions.
    train_dataset=Dataset.from_list([{"prompt": turns[:-1], "completion": turns[-1:]} for turns in conversations]),
    processing_class=AutoTokenizer.from_pretrained(job.model),
    peft_config=LoraConfig(r=job.rank, lora_alpha=2 * job.rank, target_modules="all-linear", task_type="CAUSAL_LM"),
    callbacks=[Log()],
).train()
