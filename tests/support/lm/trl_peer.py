"""Computes the loss, metrics and gradients of TRL's DPOTrainer for each case in a file, and saves them there."""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer


def compute(source, pairs, weights, options, has_adapters):
    settings = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    trainer = DPOTrainer(
        AutoModelForCausalLM.from_pretrained(source),
        ref_model=None if has_adapters else AutoModelForCausalLM.from_pretrained(source),
        args=DPOConfig(str(Path(pairs).parent / "trl"), **settings, **options),
        train_dataset=Dataset.from_list([json.loads(line) for line in Path(pairs).read_text().splitlines()]),
        processing_class=AutoTokenizer.from_pretrained(source),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear") if has_adapters else None,
    )
    model = trainer.model.train()
    trained = {
        name.removeprefix("base_model.model."): each for name, each in model.named_parameters() if each.requires_grad
    }
    for name, parameter in trained.items():
        parameter.data.copy_(weights[name])
    loss = trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    metrics = {name: float(values[-1]) for name, values in trainer._metrics["train"].items()}
    return metrics | {"loss": loss.item()}, {name: parameter.grad for name, parameter in trained.items()}


torch.save({name: compute(**case) for name, case in torch.load(sys.argv[1]).items()}, sys.argv[1])
