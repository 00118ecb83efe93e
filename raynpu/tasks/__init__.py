"""Models and data. A task knows nothing of ranks, devices or engines."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from raynpu.config.validation import nearest
from raynpu.errors import InputError
from raynpu.tasks import cell

if TYPE_CHECKING:
    from raynpu.tasks.base import Task

BUILT_IN = {
    "lm": "raynpu.tasks.lm.task:LanguageModelTask",
    "segmentation": "raynpu.tasks.segmentation.task:SegmentationTask",
}


def task_class(name: str) -> "type[Task]":
    module_name, _, class_name = BUILT_IN.get(name, name).partition(":")
    if not class_name.isidentifier() or not all(part.isidentifier() for part in module_name.split(".")):
        choices = ", ".join(BUILT_IN)
        raise InputError(f"task must be {choices} or package.module:Class, not {name!r}.{nearest(name, BUILT_IN)}")
    if name not in BUILT_IN and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    from raynpu.tasks.base import Task

    try:
        module = importlib.import_module(module_name)
        found = cell.find(name) if module_name == "__main__" else getattr(module, class_name, None)
    except ImportError as error:
        raise InputError(f"task={name} cannot be imported: {error}.") from None
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise InputError(f"task={name}: {module_name} has no subclass of raynpu.Task named {class_name}.")
    if found.__abstractmethods__:
        raise InputError(f"task={name} must also define {', '.join(sorted(found.__abstractmethods__))}.")
    return found


def section_types(name: str) -> tuple[Any, Any]:
    task = task_class(name)
    return task.ModelConfig, task.DataConfig
