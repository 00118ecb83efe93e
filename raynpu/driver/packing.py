"""Gives each conversation a row of its own where the model cannot keep those of one row apart."""

import logging

from raynpu.config.schema import Config
from raynpu.sources.tokenizer_checks import tokenizer_of
from raynpu.tasks.base import Task, has_own_data_code


def unpacked_config(task: Task) -> Config | None:
    """Returns the task's config with `data.pack=false` if its model calls for that, and else None."""
    data = task.config.data
    # The user's own samples may hold several conversations whatever the setting says.
    if tokenizer_of(task) is None or data.format != "chat" or data.pack is not None or has_own_data_code(task):
        return None
    if data.document_mask or not (fault := getattr(task.model_spec, "packing_fault", None)):
        return None
    logging.getLogger("raynpu").warning("Each conversation gets a row of its own, since %s.", fault)
    return task.config.model_copy(update={"data": data.model_copy(update={"pack": False})})
