"""Builds a step's model on the device and on the reference, and compares the step's micro-batches."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, Literal

from pydantic import BaseModel
from torch import Tensor, nn

from raynpu.accelerators.base import DTYPES, Accelerator
from raynpu.checkpoint.manifest import Base, Manifest, Progress, read_manifest
from raynpu.checkpoint.shards import read_weights
from raynpu.config.epochs import in_steps
from raynpu.config.schema import Config
from raynpu.data.seeding import seeded
from raynpu.distributed.meta_init import LazyWeights
from raynpu.distributed.torch_private import without_recomputing
from raynpu.models.lora.weights import plain_name
from raynpu.storage import Location
from raynpu.tasks import create_task
from raynpu.tasks.base import Task, count_samples, has_reference
from raynpu.training.base_weights import read_base
from raynpu.training.guards import Guards
from raynpu.verification.batches import use_stored_reference, weighted_batches, with_own_reference
from raynpu.verification.comparing import Comparer
from raynpu.verification.operators import Forms, Switchboard, fused_forms, plain_forms
from raynpu.verification.result import Findings
from raynpu.verification.side import Side

Against = Literal["cpu", "plain", "device"]


class Request(BaseModel):
    """Which step to verify, and where the weights before it are. These are the `Job.arguments` of the ranks."""

    step: int = 1
    against: Against = "cpu"
    # The most samples to compare, in whole micro-batches, or None for all.
    samples: int | None = None
    # The data-parallel ranks of training, whose micro-batches are compared one after the other.
    groups: int = 1
    # The checkpoint of the step before. Without one, the model starts as a new run's does.
    checkpoint: str | None = None
    # These are as in `TrainArguments`.
    data_keys: dict[str, str] = {}
    init_from: dict[str, str | None] | None = None
    init_from_is_of_stock: bool = False
    init_from_classes: list[str] | None = None
    base: Base | None = None


def verify_step(
    config: Config,
    request: Request,
    device: Accelerator,
    reference: Accelerator,
    on_progress: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    """Computes a step on both accelerators, and returns what `raynpu verify --json` prints."""
    manifest = read_manifest(Location.parse(request.checkpoint)) if request.checkpoint else None
    progress = manifest.progress if manifest else Progress()
    precision = device.precision(config.engine)
    with ExitStack() as undo:
        undo.enter_context(without_recomputing())
        undo.callback(device.bind_thread)
        # torch_npu aborts in any backward pass while a device is open that has not used its stream yet.
        reference.bind_thread()
        reference.mark()
        comparer = _build_comparer(config, request, manifest, (device, reference), on_progress, undo)
        task = comparer.device.task
        loss_scale = Guards(task.config, precision, progress, request.step).loss_scale
        run = Location.parse(request.checkpoint).parent.parent if request.checkpoint else None
        lacks_reference = has_reference(task) and not (run and use_stored_reference(task, run, request.step))
        batches = weighted_batches(task, request.step, request.groups, loss_scale)
        findings = Findings()
        loss = 0.0
        samples = 0
        for batch in batches:
            part, comparisons = comparer.compare(with_own_reference(batch, comparer) if lacks_reference else batch)
            findings.add(comparisons)
            loss += part
            samples += batch.samples
            if not findings.agrees or samples >= (request.samples or math.inf):
                break
    batch_size = sum(batch.samples for batch in batches)
    notes = comparer.notes
    if not math.isfinite(loss):
        notes.append("The loss is not finite on the device. Values that are not finite on either side count as equal.")
    if lacks_reference and (request.step > 1 or config.train.reference):
        notes.append("The reference model has not scored these samples, so the step's own weights stood in for it.")
    if config.engine.compile:
        notes.append("The model ran eagerly, so this says nothing of what engine.compile makes of it.")
    references = {"cpu": "plain fp32 on the CPU", "plain": "its plain operators in fp32", "device": reference.device}
    return {
        **findings.summary(),
        "step": request.step,
        "device": f"{device.device} ({device.chip})",
        "precision": precision,
        "against": request.against,
        "reference": str(references[request.against]),
        "loss": loss if samples == batch_size and math.isfinite(loss) else None,
        "samples": samples,
        "batch_size": batch_size,
        "notes": notes,
    }


def _build_comparer(
    config: Config,
    request: Request,
    manifest: Manifest | None,
    accelerators: tuple[Accelerator, Accelerator],
    on_progress: Callable[[str], None],
    undo: ExitStack,
) -> Comparer:
    """Builds the task and its model once for each side, since the user's code may keep state in either."""
    on_progress("building the model")
    progress = manifest.progress if manifest else Progress()
    precision = accelerators[0].precision(config.engine)
    is_against_device = request.against == "device"
    sides: list[Side] = []
    forms: Forms = {}
    for accelerator in accelerators:
        accelerator.bind_thread()
        task = create_task(config)
        task.data_spec.use_cache_keys(request.data_keys)
        task.config = in_steps(task.config, count_samples(task, "train"))
        spec = task.model_spec
        model, initial = _build_model(task, request, progress)
        routing = spec.routing(model, accelerator)
        if routing and progress.expert_loads:
            routing.remember(progress.expert_loads)
        if not sides:
            weights = _weights_before(task, model, initial, request, manifest, precision)
            forms, notes = fused_forms(config, accelerator, precision, spec.wanted_kernels(model))
            switchboard = Switchboard(forms)
        elif not is_against_device:
            forms = plain_forms(forms)
        if config.engine.fused_ops:
            switchboard.forms = plain_forms(forms)
            spec.apply_kernels(model, switchboard.kernels, undo)
        sides.append(Side(task, model, routing, accelerator, forms, switchboard))
    reference_precision = precision if is_against_device else "fp32"
    comparer = Comparer(sides[0], sides[1], switchboard, weights, precision, reference_precision, on_progress)
    comparer.notes += notes
    return comparer


def _build_model(task: Task, request: Request, progress: Progress) -> tuple[nn.Module, Mapping[str, Tensor]]:
    """Builds the model as a rank of training does, and returns it with its initial weights."""
    spec = task.model_spec
    train = task.config.train
    stock = None
    if request.base is not None and request.base.is_of_stock:
        stock = read_base(request.base, spec)
    elif request.base is None and request.init_from and request.init_from_is_of_stock:
        stock = spec.transferred(_source_weights(task, request.init_from, of_stock=True), request.init_from_classes)
    with seeded(spec.seed):
        model, initial = spec.start(not (train.init_from or train.branch_from), stock)
        spec.set_training_mode(model)
        initial = spec.add_adapters(model, initial)
    if progress.trainable_since is not None:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in progress.trainable_since)
    return model.float(), initial


def _source_weights(task: Task, source: Mapping[str, str | None], of_stock: bool) -> Mapping[str, Tensor]:
    if source["checkpoint"] is None:
        return task.model_spec.pretrained_weights(str(source["pretrained"]), of_stock)
    folder = Location.parse(source["checkpoint"])
    return read_weights(folder, read_manifest(folder))


def _weights_before(
    task: Task,
    model: nn.Module,
    initial: Mapping[str, Tensor],
    request: Request,
    manifest: Manifest | None,
    precision: str,
) -> Mapping[str, Tensor]:
    """Returns the parameters and buffers that the step starts from. Each is read when it is asked for."""
    buffers = dict(model.named_buffers())
    parameters = {name for name, _ in model.named_parameters()}
    sources: list[Mapping[str, Tensor]] = []
    if request.checkpoint and manifest:
        # Training goes on from the weights themselves, and not from their moving average.
        stored = {name: tensor for name, tensor in manifest.tensors.items() if name.startswith("model/")}
        without_average = manifest.model_copy(update={"tensors": stored})
        sources.append(read_weights(Location.parse(request.checkpoint), without_average))
    if request.base is not None and (manifest or not request.base.is_of_stock):
        base = read_base(request.base, task.model_spec)
        names = [name for name in [*parameters, *buffers] if plain_name(name) in base]
        sources.append(LazyWeights(names, lambda name: base[plain_name(name)]))
    elif request.base is None and request.init_from and not request.init_from_is_of_stock:
        sources.append(_source_weights(task, request.init_from, of_stock=False))
    found = ChainMap(*sources, initial, buffers)  # type: ignore[arg-type]
    if task.config.engine.is_ddp:
        return found

    # ZeRO and FSDP round the weights before any module sees them, so the rounded ones are both sides' input.
    def rounded(name: str) -> Tensor:
        values = found[name]
        return values.to(DTYPES[precision]) if name in parameters and values.is_floating_point() else values

    return LazyWeights([*parameters, *buffers], rounded)
