"""The functions behind both the Python interface and the command line."""

from __future__ import annotations

import os
import secrets
import time
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

from raynpu.accelerators.kinds import without_torch_npu
from raynpu.cluster import external
from raynpu.cluster.choice import open_launcher
from raynpu.config.layers import Layer, as_overrides, collect
from raynpu.config.loading import load_config
from raynpu.config.schema import Config
from raynpu.driver import remote
from raynpu.driver.result import Result
from raynpu.tasks import section_types

if TYPE_CHECKING:
    from pandas import DataFrame


def train(config: Layer, *overrides: Layer) -> Result:
    """Train, or resume the run of that name.

    Each argument is a YAML file, a dict, a config object or a "key=value" string, merged as on the command line.
    In a dict, a class may stand for its import path.
    With an `http://` cluster.address, this is `submit` and then `attach`.
    Raises `InputError`, `RunFailed` or `Interrupted`. Under torchrun or Slurm, ranks other than 0 exit when it ends.
    """
    return run_training([config, *overrides])


def evaluate(source: str | os.PathLike[str] | Result, *overrides: Layer) -> Result:
    """Score a model on `data.val`, or on the part that `eval.split` names. Its own config is the base."""
    layers, common = _named(list(overrides), [], "eval", partial=True)
    external.follow_unless_first(common)
    with driver_imports(common):
        from raynpu.driver.scoring import run_evaluation
        from raynpu.driver.source import open_source

        opened = open_source(str(source.checkpoint if isinstance(source, Result) else source), common)
        config = load_config(layers, section_types, [opened.base_for(layers)])
        with open_launcher(config) as launcher:
            return run_evaluation(opened, config, launcher)


def generate(
    source: str | os.PathLike[str] | Result,
    prompt: str | list[dict[str, Any]],
    *overrides: Layer,
    max_tokens: int = 200,
    temperature: float = 0.8,
    top_k: int = 40,
    seed: int = 0,
    chat: bool | None = None,
    tools: list[dict[str, Any]] | None = None,
) -> str:
    """The prompt with its continuation, or in a chat the assistant's answer. Runs on this machine.

    The chat template is applied to a list of messages, for a model with `data.format=chat`, or as `chat` says.
    """
    from raynpu.commands.generate import generate_text
    from raynpu.models.causal_lm.generation import Sampling

    name = str(source.checkpoint if isinstance(source, Result) else source)
    return generate_text(name, list(overrides), prompt, Sampling(max_tokens, temperature, top_k, seed), chat, tools)[0]


def predict(
    source: str | os.PathLike[str] | Result,
    images: Any,
    *overrides: Layer,
    output: str | os.PathLike[str] | None = None,
) -> Any:
    """The class of each pixel, from a segmentation model. Runs on this machine.

    `images` is a file, a Pillow image or an array of values as stored, and the result an array, [height, width], with
    -1 where there is no data. A list of those, a folder or a glob gives a list.
    With `output`, masks and overlays are written there as `raynpu predict` writes them, and the masks' paths returned.
    """
    from raynpu.commands.predict import predict_arrays, write_predictions

    name = str(source.checkpoint if isinstance(source, Result) else source)
    if output is None:
        return predict_arrays(name, images, list(overrides))
    return write_predictions(name, images if isinstance(images, list) else [images], str(output), list(overrides))


def submit(config: Layer, *overrides: Layer, working_dir: str | None = None) -> str:
    """Start a run as a Ray job, which goes on when this process ends. Returns its name, for `attach`.

    `cluster.address` is the head's dashboard, such as http://head:8265. The job runs in a copy of `working_dir`.
    """
    layers, common = _named([config, *overrides], [])
    remote.submit(layers, common, working_dir)
    return str(common.run.name)


def attach(name: str, address: str | None = None) -> Result:
    """Follow the job that `submit` last started for that run, until it ends. An interrupt leaves it running."""
    return remote.attach(name, address)


def sweep(
    config: Layer,
    *overrides: Layer,
    over: Mapping[str, Any],
    samples: int = 1,
    parallel: int = 1,
    stop_early: bool = True,
) -> DataFrame:
    """Train a run for each setting, or go on with the sweep of that name. Returns the trials, the best first.

    `over` maps a config key to a list of values, or to `{"uniform": [low, high]}` or `{"log_uniform": [low, high]}`.
    Each combination of the lists is run with `samples` draws from the ranges.
    """
    from pandas import DataFrame

    return DataFrame(run_sweeping([config, *overrides], over, samples, parallel, stop_early)).set_index("name")


def run_sweeping(
    layers: list[Layer], space: Mapping[str, Any], samples: int, parallel: int, stop_early: bool
) -> list[dict[str, Any]]:
    layers, common = _named(layers, [], "sweep")
    with without_torch_npu():
        from raynpu.commands.sweep import run_sweep, settings_of

        return run_sweep(layers, training_config, settings_of(space, samples, common.run.seed), parallel, stop_early)


def run_training(layers: list[Layer], defaults: Iterable[Layer] = ()) -> Result:
    started, defaults = time.monotonic(), list(defaults)
    layers, common = _named(layers, defaults)
    if common.cluster.launcher == "ray" and remote.is_job_server(common.cluster.address):
        return attach(submit(*defaults, *layers), common.cluster.address)
    external.follow_unless_first(common)
    with remote.reporting_errors():
        if common.train.branch_from:
            # The launcher needs the parent's batch and layout.
            with driver_imports(common):
                common = training_config(layers, defaults)
        # A local launcher starts its own imports now, beside the driver's.
        with open_launcher(common) as launcher, driver_imports(common):
            from raynpu.driver.job import run_job

            return run_job(training_config(layers, defaults), launcher, started)


def training_config(layers: list[Layer], defaults: Iterable[Layer] = ()) -> Config[Any, Any]:
    """With `train.init_from`, that SOURCE's model is the base, and with `train.branch_from` its whole config.

    Once the run has begun, its own is.
    """
    defaults = list(defaults)
    common = _common_config(layers, defaults)
    if common.train.branch_from:
        from raynpu.driver.branching import branch_base

        defaults = [branch_base(common, layers)]
    elif common.train.init_from:
        from raynpu.driver.fine_tuning import inherited
        from raynpu.driver.source import Source, open_source, own_config

        kept = {name: value for name, value in collect(defaults).tree.items() if name != "model"}
        if own := own_config(common):
            defaults = [kept, Source(own).model_only(layers)]
        else:
            defaults = [kept, inherited(open_source(common.train.init_from, common), layers, kept)]
    elif common.task != "lm" or common.data.get("tokenizer", "bytes") != "bytes":
        from raynpu.driver.source import is_language_model, own_config

        # A plan needs no storage, and a job reports what is wrong with it.
        with suppress(OSError):
            if (own := own_config(common)) and is_language_model(own):
                defaults.append({"data.special_tokens": own["data"]["special_tokens"]})
            elif own and own.get("data", {}).get("legacy_reading"):
                defaults.append({"task": common.task, "data.legacy_reading": True})
    return load_config(layers, section_types, defaults)


def driver_imports(config: Config[Any, Any]) -> AbstractContextManager[None]:
    """A local run's driver is on the devices' node, and may share its process with a rank."""
    is_beside_devices = config.cluster.launcher == "local" and config.cluster.device != "cpu"
    return nullcontext() if is_beside_devices else without_torch_npu()


def _common_config(layers: list[Layer], defaults: list[Layer], partial: bool = False) -> Config[Any, Any]:
    """A branch's other settings can be checked only on top of its parent's."""
    train = collect(layers).tree.get("train")
    if not isinstance(train, dict) or not train.get("branch_from"):
        return load_config(layers, defaults=defaults, partial=partial)
    own = ("task=", "run.", "cluster.", "npu.", "mlflow.", "recovery.", "train.branch_from=")
    return load_config([each for each in as_overrides(layers) if each.startswith(own)], partial=True)


def _named(
    layers: list[Layer], defaults: list[Layer], prefix: str = "", partial: bool = False
) -> tuple[list[Layer], Config[Any, Any]]:
    """The layers with a generated `run.name` if they have none, and the sections that every task has."""
    common = _common_config(layers, defaults, partial)
    if common.run.name:
        return layers, common
    prefix = prefix or common.task.rpartition(":")[2].lower()
    name = f"run.name={prefix}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    return _named([*layers, name], defaults, prefix, partial)
