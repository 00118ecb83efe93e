"""Starts a run from `train.branch_from`. The branch copies the checkpoint, so its parent is free to delete it."""

from collections.abc import Iterable

from raynpu.checkpoint.manifest import DamagedCheckpoint, Manifest, read_manifest
from raynpu.checkpoint.store import CheckpointStore
from raynpu.config.layers import Layer, Tree, collect, merge, section_of
from raynpu.config.schema import Config
from raynpu.driver.plan import Plan
from raynpu.driver.recovery.rollback import SKIPPED_STEPS
from raynpu.driver.resume_checks import check_resume
from raynpu.errors import InputError
from raynpu.formats import MANIFEST_VERSION
from raynpu.plugins import is_import_path
from raynpu.redaction import redact, redact_all
from raynpu.run.folder import RunFolder
from raynpu.sources.source import Source, open_source
from raynpu.sources.stored_config import BUILT_IN_CALLBACKS, without_stale_decay_steps
from raynpu.sources.tokenizer_checks import check_tokenizer
from raynpu.storage import Location


def branch_base(common: Config, layers: Iterable[Layer]) -> Tree:
    """Returns the parent's config, as the base for the user's layers."""
    user = collect(layers).tree
    source = _open_parent(common)
    stored = read_manifest(_checkpoint_of(source)).config
    # Unlike raynpu's own, the user's callbacks may change how the model trains.
    names = ", ".join(entry["name"] for entry in stored.get("callbacks", []) if entry["name"] not in BUILT_IN_CALLBACKS)
    if names and "callbacks" not in user:
        raise InputError(
            f"{source} was trained with callbacks, which a branch does not take over. Name them with their arguments, "
            f"as in 'callbacks=[{names}]', or set 'callbacks=[]' to go on without them."
        )
    optimizer = stored["optimizer"]["name"]
    if is_import_path(optimizer) and section_of(user, "optimizer").get("name") is None:
        raise InputError(f"{source} was trained with code of yours. Add optimizer.name={optimizer} to import it.")
    # `Source` resets these settings, since an evaluation does not need them. A branch trains, and does.
    kept = {"train": {"phases": stored["train"].get("phases", [])}, "eval": {"enabled": stored["eval"]["enabled"]}}
    layout = {name: value for name, value in stored["engine"].items() if name != "deepspeed_config"}
    # Once the user has named its class again, a custom optimizer keeps its settings.
    if section_of(user, "optimizer").get("name") == stored["optimizer"]["name"]:
        kept["optimizer"] = stored["optimizer"]
    return without_stale_decay_steps(merge(source.base_config(layers), kept | {"engine": layout}), user)


def check_parent(plan: Plan) -> tuple[Location, Manifest]:
    """Checks that the run can continue from its parent's checkpoint. Returns that folder and its manifest."""
    parent = _open_parent(plan.config)
    check_tokenizer(plan.task, parent.config, parent)
    folder = _checkpoint_of(parent)
    manifest = read_manifest(folder)
    if plan.config.train.init_from and not plan.task.model_spec.lora:
        raise InputError("train.init_from and train.branch_from both give the first weights. Set only one of them.")
    check_resume(plan, manifest)
    if manifest.step >= plan.steps:
        raise InputError(
            f"train.branch_from={folder} is at step {manifest.step}, and the run has {plan.steps} steps. "
            "A branch counts its parent's steps too, so raise its length."
        )
    return folder, manifest


def check_same_parent(plan: Plan, latest: Manifest) -> None:
    """Refuses a `train.branch_from` that is not the existing run's.

    Otherwise a forgotten `run.name` would turn the parent into its own branch.
    """
    wanted = plan.config.train.branch_from
    then = latest.config.get("train", {}).get("branch_from")
    if wanted and redact(wanted) != then:
        origin = f"has train.branch_from={then}, which resumes it" if then else "is no branch"
        raise InputError(
            f"The run {plan.config.run.name} exists and {origin}. "
            f"train.branch_from={redact(wanted)} needs a new run.name."
        )


def begin_branch(plan: Plan, run: RunFolder, store: CheckpointStore, parent: Location, manifest: Manifest) -> None:
    """Links or copies the parent's checkpoint into the run, and commits it without the parent's scores."""
    folder = store.folder(manifest.step)
    try:
        for file in manifest.files:
            (parent / file.name).link_or_copy(folder / file.name)
    except (OSError, DamagedCheckpoint) as error:
        raise InputError(f"train.branch_from={parent} could not be copied: {error}") from None
    if manifest.progress.skipped_steps:
        (run.location / SKIPPED_STEPS).write_json(manifest.progress.skipped_steps, indent=None)
    # The parent's scores may be on other data, and its time is not this run's.
    states = {
        key: state for key, state in manifest.progress.callback_states.items() if key.split()[0] != "EarlyStopping"
    }
    progress = manifest.progress.model_copy(
        update={"best_score": None, "step_seconds": 0.0, "stopped_by_callback": False, "callback_states": states}
    )
    # The branch has no earlier checkpoint to go back to, so its checks begin here.
    progress.trusted_step = None
    config = merge(redact_all(manifest.config), {"train": {"branch_from": redact(str(plan.config.train.branch_from))}})
    changed = {"format_version": MANIFEST_VERSION, "progress": progress, "config": config}
    store.commit(manifest.model_copy(update=changed | {"score": None, "metrics": None}))
    parent_run_id = Source({}, checkpoint=parent).mlflow_run_info.get("run_id")
    run.event("branched", source=str(parent), step=manifest.step, source_run_id=parent_run_id)


def _open_parent(config: Config) -> Source:
    return open_source(str(config.train.branch_from), config, "resume")


def _checkpoint_of(source: Source) -> Location:
    if source.checkpoint is None:
        raise InputError(f"train.branch_from={source} holds weights alone, and no optimizer. Use train.init_from.")
    return source.checkpoint
