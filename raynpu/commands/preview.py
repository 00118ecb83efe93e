"""Shows a step's samples as they will be trained on, for `raynpu preview`."""

from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from raynpu.config.schema import Config
from raynpu.data.text.tokenizing.tokenizer import Tokenizer
from raynpu.data.text.windows import IGNORED
from raynpu.errors import InputError
from raynpu.formats.config import built_in_base
from raynpu.tasks import create_task
from raynpu.tasks.base import count_samples
from raynpu.tasks.batches import training_batches
from raynpu.tasks.dpo.task import DpoTask
from raynpu.tasks.lm.task import LanguageModelTask


class Span(TypedDict):
    """Consecutive tokens that are all targets, or all not."""

    text: str
    tokens: int
    target: bool


class TextSample(TypedDict):
    """A sample's counts of tokens, and the spans of each of its documents."""

    tokens: int
    targets: int
    padding: int
    documents: list[list[Span]]


def preview(config: Config, step: int, count: int | None, output: str | None) -> dict[str, Any]:
    """Returns what `raynpu preview --json` prints. For a segmentation task it also writes a sheet of images."""
    if built_in_base(config.plain()) == "segmentation":
        from raynpu.commands.preview_images import preview_images
        from raynpu.tasks.segmentation.task import SegmentationTask

        if isinstance(task := create_task(config), SegmentationTask):
            return preview_images(task, step, count or 8, Path(output or "preview.png"))
    if output:
        raise InputError("--output is for the sheet of task=segmentation. Text is printed.")
    return {"step": step, "samples": preview_samples(config, step, count or 1)}


def preview_samples(config: Config, step: int, count: int) -> list[TextSample]:
    """Returns the first `count` samples of a language model's step, decoded, with their targets marked."""
    task = create_task(config)
    if not isinstance(task, LanguageModelTask):
        raise InputError(
            f"raynpu preview shows the samples of task=lm and task=segmentation, and not those of task={config.task}."
        )
    task.data_spec.check(["train"])
    if not count_samples(task, "train"):
        raise InputError("There is nothing to show. Set data.train, such as data.train=corpus.txt.")
    batches, index = training_batches(task, 1, 0).locate(step)
    batch = batches.opening(index, count)
    inputs = batch["inputs"].numpy()
    targets = batch["targets"].numpy()
    positions = batch["positions"].numpy() if "positions" in batch else np.indices(inputs.shape)[1]
    is_chat = config.data.format == "chat" or isinstance(task, DpoTask)
    rows = [_sample(*row, task.tokenizer, is_chat) for row in zip(inputs, targets, positions, strict=True)]
    return list(map(_pair, rows[0::2], rows[1::2])) if isinstance(task, DpoTask) else rows


def _pair(chosen: TextSample, rejected: TextSample) -> TextSample:
    """Joins the two rows of a preference pair into one sample, whose documents end where their answers do."""
    documents = []
    for row in (chosen, rejected):
        (spans,) = row["documents"]
        documents.append(spans if spans[-1]["target"] else spans[:-1])
    tokens = chosen["tokens"] + rejected["tokens"]
    # A row's last token is no input.
    padding = tokens - sum(span["tokens"] for spans in documents for span in spans) + 2
    targets = chosen["targets"] + rejected["targets"]
    return {"tokens": tokens, "targets": targets, "padding": padding, "documents": documents}


def _sample(
    inputs: np.ndarray, targets: np.ndarray, positions: np.ndarray, tokenizer: Tokenizer, is_chat: bool
) -> TextSample:
    documents = []
    padding = 0
    is_target = targets != IGNORED
    # A row of a mixture's plain text has no token that is not trained on.
    is_chat = is_chat and not is_target.all()
    for start, stop in pairwise([*np.flatnonzero(positions == 0), len(inputs)]):
        if is_chat and not is_target[start:stop].any():
            padding += int(stop - start)
            continue
        # A token is the target of the one before it.
        tokens = inputs[start:stop].tolist()
        marks = [start and is_target[start - 1], *is_target[start : stop - 1]]
        marks[0] = marks[0] and not is_chat
        if is_target[stop - 1] and (is_chat or stop == len(inputs)):
            tokens = [*tokens, int(targets[stop - 1])]
            marks = [*marks, True]
        documents.append(_spans(tokens, [bool(mark) for mark in marks], tokenizer))
    return {"tokens": len(inputs), "targets": int(is_target.sum()), "padding": padding, "documents": documents}


def _spans(tokens: list[int], marks: list[bool], tokenizer: Tokenizer) -> list[Span]:
    """Decodes each run of tokens whose marks are equal."""
    spans: list[Span] = []
    start = 0
    for mark, group in groupby(marks):
        stop = start + len(list(group))
        # Decoders drop the space that starts a text, so each span is decoded together with the token before it.
        lead = tokens[max(start - 1, 0) : start]
        before, both = tokenizer.backend.decode_batch([lead, lead + tokens[start:stop]], skip_special_tokens=False)
        spans.append({"text": both.removeprefix(before), "tokens": stop - start, "target": mark})
        start = stop
    return spans
