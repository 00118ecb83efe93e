"""Hugging Face's Trainer, for torchrun. On a GPU or NPU it is compiled, in bf16."""

from transformers import Trainer, TrainerCallback, TrainingArguments

from benchmarks.peers.common import Windows, language_model, log, settings


class Log(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            log(job, state.global_step, logs["loss"])


job = settings()
on_cpu = job.device == "cpu"
arguments = TrainingArguments(
    job.folder,
    per_device_train_batch_size=job.batch,
    max_steps=job.steps,
    learning_rate=1e-3,
    optim="adamw_torch_fused",
    use_cpu=on_cpu,
    bf16=not on_cpu,
    torch_compile=not on_cpu,
    ddp_backend="gloo" if on_cpu else None,
    ddp_find_unused_parameters=False,
    logging_steps=job.log_every,
    logging_nan_inf_filter=False,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
Trainer(language_model(job), arguments, train_dataset=Windows(job), callbacks=[Log()]).train()
