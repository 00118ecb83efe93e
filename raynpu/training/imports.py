"""What is imported ahead of a rank: by its node, once for all ranks, and then by its own process on standby."""

import importlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from raynpu.config.environment import hidden_module
from raynpu.config.schema import Config


def node_modules(config: Config[Any, Any], device: str) -> list[str]:
    """transformers, DeepSpeed and torch_npu ask a GPU's or NPU's runtime for its devices, which no fork survives."""
    modules = ["raynpu.training.session", "raynpu.engines.ddp", "torch._dynamo"]
    if config.engine.name == "fsdp":
        modules += ["raynpu.engines.fsdp", "torch.distributed.fsdp", "torch.distributed.tensor.parallel"]
    return modules + (_library_modules(config) if device == "cpu" else [])


def rank_modules(config: Config[Any, Any], device: str) -> list[str]:
    modules = ["raynpu.accelerators.npu.device"] if device == "npu" else []
    return modules + _library_modules(config) + [name.partition(":")[0] for name in config.worker_import_paths]


def import_ahead(modules: Iterable[str]) -> None:
    for module in modules:
        # The rank meets the same error, and reports it. DeepSpeed would bring MLflow along.
        with suppress(Exception):
            if module == "deepspeed":
                with hidden_module("mlflow"):
                    importlib.import_module(module)
            else:
                importlib.import_module(module)


def _library_modules(config: Config[Any, Any]) -> list[str]:
    modules = []
    if config.task == "lm":
        family = dict(config.model).get("family", "gpt_neox")
        modules += ["raynpu.tasks.lm.task", f"transformers.models.{family}.modeling_{family}"]
    elif config.task == "segmentation":
        modules += ["raynpu.tasks.segmentation.task", "matplotlib.figure"]
    return modules + (["deepspeed"] if config.engine.stage else [])
