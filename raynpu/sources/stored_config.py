"""Loads a run's stored config, as the base for the job that resumes the run."""

from contextlib import suppress

from raynpu.checkpoint.store import CheckpointStore
from raynpu.config.combinations import check_combinations
from raynpu.config.engine import NO_PARALLELISM
from raynpu.config.kinds import Kinds
from raynpu.config.layers import Layer, Tree, as_overrides, collect, merge, section_of
from raynpu.config.loading import SectionTypes, load_config
from raynpu.config.schema import Config, RunConfig
from raynpu.config.text import parse_yaml
from raynpu.errors import InputError
from raynpu.formats.config import built_in_base
from raynpu.formats.side_files import migrate_run_config
from raynpu.plugins import is_import_path
from raynpu.sources.source import Source, is_language_model
from raynpu.storage import Location
from raynpu.tasks import BUILT_IN

# These may be imported on a stored config's word alone, since they are raynpu's own.
BUILT_IN_CALLBACKS = ("raynpu:EarlyStopping", "raynpu:GenerateSamples")


def load_stored_config(run: RunConfig, user: Tree) -> Tree | None:
    """Returns the config of the run's last job, or None if this job starts the run.

    A run without a checkpoint has nothing to keep, so a job that names a model or data starts it anew.
    """
    if not run.name:
        return None
    folder = Location.parse(run.storage) / run.name
    store = CheckpointStore(folder)
    if not store.has_manifest() and (user.keys() & {"task", "model", "data"} or _names_a_source(user)):
        return None

    def config_of_checkpoint() -> Tree | None:
        manifest = store.newest_manifest()
        return manifest.config if manifest else None

    last = _last_config(folder)
    config = migrate_run_config(last, config_of_checkpoint) if last else config_of_checkpoint()
    if config is None:
        return None
    tokenizer = folder / "tokenizer"
    if is_language_model(config) and config["data"].get("tokenizer", "bytes") != "bytes" and tokenizer.exists():
        config = merge(config, {"data": {"tokenizer": tokenizer.address}})
    return config


def resumed_config(
    stored: Tree, layers: list[Layer], defaults: Tree, section_types: SectionTypes | None = None
) -> Config:
    """Merges the layers over a run's stored config. From `defaults`, only the keys that belong to the job apply."""
    user = collect(layers).tree
    _check_code_is_named(stored, user, defaults)
    kinds = Kinds(Config[section_types(user.get("task", stored["task"]))] if section_types else Config)  # type: ignore[misc, arg-type]
    base = kinds.split(_for_task(stored, user, layers) if section_types else stored)[0]
    bases = [kinds.split(defaults)[1], without_stale_decay_steps(base, user)]
    layers = [*layers, *as_overrides([_with_stored_arguments(stored, user)])]
    try:
        check_combinations(load_config(layers, defaults=bases, partial=True, is_stored=True))
    except InputError:
        # The stored parallelism does not suit this job's engine or workers. Any layout gives the same numbers.
        bases.append({"engine": NO_PARALLELISM})
    return load_config(layers, section_types, bases, is_stored=True)


def without_stale_decay_steps(base: Tree, user: Tree) -> Tree:
    """Drops `decay_steps` where the user changes the schedule, since schedules count it from different ends."""
    schedule = base.get("schedule", {})
    if section_of(user, "schedule").get("name", schedule.get("name")) == schedule.get("name"):
        return base
    return base | {"schedule": {name: value for name, value in schedule.items() if name != "decay_steps"}}


def _for_task(stored: Tree, user: Tree, layers: list[Layer]) -> Tree:
    """Replaces a stored task class by the one that the job names, since the stored one must not be imported."""
    if stored["task"] not in BUILT_IN:
        stored = stored | {"task": user["task"]}
    return Source(stored).base_config(layers)


def _last_config(folder: Location) -> Tree | None:
    """Reads `config.yaml`, unless it is missing or damaged."""
    file = folder / "config.yaml"
    if file.exists():
        with suppress(InputError, UnicodeDecodeError):
            config = parse_yaml(file.read().decode("utf-8-sig"), str(file))
            # A file that was cut short may still parse, and then lacks the last section.
            if isinstance(config, dict) and config.keys() >= {"task", "train", "model", "data"}:
                return config
    return None


def _names_a_source(user: Tree) -> bool:
    return bool(section_of(user, "train").keys() & {"init_from", "branch_from"})


def _check_code_is_named(stored: Tree, user: Tree, defaults: Tree) -> None:
    """Refuses a job that does not name the run's custom classes. A run folder must not choose what is imported."""
    missing = []
    if stored["task"] not in BUILT_IN and "task" not in user:
        missing.append(f"task={stored['task']}")
    optimizer = section_of(stored, "optimizer").get("name", "")
    if is_import_path(optimizer) and "name" not in section_of(user, "optimizer"):
        missing.append(f"optimizer.name={optimizer}")
    for key, entries, given in _class_lists(stored, user):
        names = [_name_of(entry) for entry in entries]
        if given is None and any(is_import_path(name) and name not in BUILT_IN_CALLBACKS for name in names):
            missing.append(f"'{key}=[{', '.join(names)}]'")
    if missing:
        raise InputError(
            f"This run uses code of yours, which raynpu imports only where the job names it. Add {' '.join(missing)} "
            "to go on with the stored settings."
            + (" An empty list goes on without them." if "[" in missing[-1] else "")
        )
    script_task = defaults.get("task")
    if "task" not in user and script_task in BUILT_IN and script_task != built_in_base(stored):
        raise InputError(f"This run has task={stored['task']}, and this script is for task={script_task}.")


def _with_stored_arguments(stored: Tree, user: Tree) -> Tree:
    """Returns the user's callbacks and trackers, with stored values for the arguments that they omit."""
    lists: Tree = {}
    for key, entries, given in _class_lists(stored, user):
        if entries and isinstance(given, list | tuple):
            unused = list(entries)
            lists[key] = []
            for entry in given:
                name = _name_of(entry)
                earlier = next((each for each in unused if _name_of(each) == name), None)
                if earlier:
                    unused.remove(earlier)
                lists[key].append(_merge_entry(earlier, entry))
    return lists


def _merge_entry(earlier: object, entry: object) -> object:
    if not isinstance(earlier, dict):
        return entry
    given = entry if isinstance(entry, dict) else {"name": entry}
    # An explicit `arguments: {}` is the way back to the class's own defaults.
    return given if given.get("arguments") == {} else merge(earlier, given)


def _name_of(entry: object) -> str:
    return str(entry.get("name") if isinstance(entry, dict) else entry)


def _class_lists(stored: Tree, user: Tree) -> list[tuple[str, list[Tree], object]]:
    """Returns each key that lists classes, with its stored entries and what the user gives for it."""
    return [
        ("callbacks", stored.get("callbacks", []), user.get("callbacks")),
        ("log.trackers", section_of(stored, "log").get("trackers", []), section_of(user, "log").get("trackers")),
    ]
