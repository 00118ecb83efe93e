"""Works out which step a SOURCE or a config means, and from which state that step starts."""

from __future__ import annotations

from dataclasses import dataclass, field

from raynpu.checkpoint.manifest import Manifest, read_manifest
from raynpu.checkpoint.store import CheckpointStore
from raynpu.config.layers import Layer, collect, merge
from raynpu.config.loading import load_config
from raynpu.config.schema import Config
from raynpu.driver.branching import check_parent
from raynpu.driver.configuring import training_config
from raynpu.driver.plan import Plan, make_plan
from raynpu.driver.resume_checks import check_resume
from raynpu.errors import InputError
from raynpu.sources.base_model import pin_base
from raynpu.sources.shapes import shape_change
from raynpu.sources.source import Source, base_of, is_language_model, open_source
from raynpu.sources.stored_config import resumed_config
from raynpu.storage import Location
from raynpu.tasks import section_types
from raynpu.verification.step import Request

# Verifying records nothing.
_QUIET = {"mlflow": {"enabled": False}, "log": {"trackers": [], "tensorboard": False}}


@dataclass
class Target:
    """A step to verify, and the newest known state before it."""

    plan: Plan
    step: int
    # Without a checkpoint, that state is the plan's initial weights, which count as those of `start_step`.
    checkpoint: Location | None = None
    start_step: int = 0
    # The workers that the run trained on, if it exists.
    trained_on: int | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def manifest(self) -> Manifest | None:
        return read_manifest(self.checkpoint) if self.checkpoint else None

    def workers(self) -> int:
        """Returns the number of workers that train this step, or the fewest that can if nothing says."""
        config = self.plan.config
        if config.cluster.worker_range:
            return config.cluster.worker_range[0]
        return config.useful_workers(self.trained_on or 1)

    def request(self) -> Request:
        """Returns the request for the step after the known state."""
        plan = self.plan
        spec = plan.task.model_spec
        request = Request(
            step=self.step, groups=plan.layout(self.workers()).workers, data_keys=plan.task.data_spec.cache_keys()
        )
        if self.checkpoint and (manifest := self.manifest):
            request.checkpoint = self.checkpoint.address
            request.base = base_of(manifest, self.checkpoint.parent.parent, plan.task) if spec.lora else None
        elif source := plan.initial_weights():
            request.init_from = source.for_workers
            request.init_from_is_of_stock = source.is_of_stock
            request.init_from_classes = source.classes
            request.base = pin_base(spec, source.is_of_stock, **source.for_workers) if spec.lora else None
        return request


def target_of_config(layers: list[Layer], step: int | None) -> Target:
    """Returns a step of the run that the layers describe, by default its first."""
    plan = make_plan(training_config([*layers, _QUIET]))
    target = Target(plan, 1)
    if plan.config.train.branch_from:
        parent, manifest = check_parent(plan)
        target = Target(plan, manifest.step + 1, parent, manifest.step, manifest.layout.get("workers"))
    if step is None or step == target.step:
        return target
    if step < target.step:
        raise InputError(f"This branch begins at step {target.step}. Step {step} is its parent's.")
    target.step = step
    name = plan.config.run.name
    if name and (checkpoint := _checkpoint_before(Location.parse(plan.config.run.storage) / name, step)):
        manifest = read_manifest(checkpoint)
        check_resume(plan, manifest)
        target = Target(plan, step, checkpoint, manifest.step, manifest.layout.get("workers"))
    return _reachable(target)


def target_of_source(name: str, layers: list[Layer], common: Config, step: int | None) -> Target:
    """Returns a step of the run that a SOURCE is from, by default the step after it."""
    source = open_source(name, common, "resume")
    step = source.step + 1 if step is None else step
    if source.checkpoint is None:
        return _target_of_model(source, layers, step)
    run = source.checkpoint.parent.parent
    checkpoint = source.checkpoint if step == source.step + 1 else _checkpoint_before(run, step)
    manifest = read_manifest(checkpoint or source.checkpoint, "resume")
    start_step = manifest.step if checkpoint else 0
    stored = merge(manifest.config, _QUIET)
    if is_language_model(stored):
        stored = merge(stored, {"data": {"tokenizer": source.config["data"]["tokenizer"]}})
    # Only the steps on the way to this one run callbacks, so only they need the user to allow that code.
    if step == start_step + 1:
        stored = stored | {"callbacks": []}
    plan = make_plan(resumed_config(stored, [*layers, _QUIET], {}, section_types))
    if checkpoint is None and plan.config.train.branch_from:
        raise InputError(f"{run} is a branch, and has no checkpoint before step {step}. Verify its parent instead.")
    target = Target(plan, step, checkpoint, start_step, manifest.layout.get("workers"))
    if (manifest.base is None) != (plan.task.model_spec.lora is None):
        raise InputError(f"model.lora must stay as it is in {source}.")
    if change := shape_change(manifest, plan.shapes):
        raise InputError(f"{source} does not fit this config: {change}.")
    try:
        check_resume(plan, manifest)
    except InputError as error:
        changes = str(error).partition("\n")[0].partition(": ")[2]
        if step != start_step + 1:
            raise InputError(f"Step {step} cannot be reached as the run reached it: {changes}") from None
        target.notes.append(f"This is not the run's own step {step}: {changes}")
    return _reachable(target)


def _target_of_model(source: Source, layers: list[Layer], step: int) -> Target:
    """Returns the step after an export or a published model, which has weights and no other state."""
    if step != source.step + 1:
        raise InputError(f"{source} holds weights alone, so only step {source.step + 1} can be computed from it.")
    layers = [*layers, _QUIET, {"train": {"init_from": source.pretrained}}]
    if source.step and "data" not in collect(layers).tree:
        config = load_config(layers, section_types, [source.base_config(layers)])
    else:
        config = training_config(layers)
    return Target(make_plan(config), step, start_step=source.step)


def _checkpoint_before(run: Location, step: int) -> Location | None:
    store = CheckpointStore(run)
    earlier = [saved for saved in store.scan() if saved < step]
    return store.folder(max(earlier)) if earlier else None


def _reachable(target: Target) -> Target:
    steps = target.plan.steps
    if target.step > max(steps, target.start_step) + 1:
        raise InputError(f"The run has {steps} steps, so the last one to verify is {steps + 1}. Raise train.steps.")
    return target
