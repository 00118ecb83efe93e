"""The functions behind both the Python interface and the command line."""

from __future__ import annotations

import os
import secrets
import time
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from raynpu.accelerators.kinds import without_torch_npu
from raynpu.config.layers import Layer
from raynpu.config.loading import load_config
from raynpu.config.schema import Config
from raynpu.driver import remote
from raynpu.driver.configuring import common_config, job_config, training_config
from raynpu.driver.result import Result
from raynpu.launch.choice import drive
from raynpu.launch.launcher import Launcher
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
    layers, _ = _named(list(overrides), [], "eval")
    common = load_config(layers, partial=True)

    def score(launcher: Launcher) -> Result:
        with driver_imports(common):
            from raynpu.driver.scoring import run_evaluation

            return run_evaluation(opened, config, launcher)

    with driver_imports(common):
        from raynpu.sources.source import open_source

        opened = open_source(str(source.checkpoint if isinstance(source, Result) else source), common)
        config = load_config(layers, section_types, [opened.base_for(layers)])
    return drive(config, score)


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


def prepare(
    inputs: Any, *overrides: Layer, output: str | os.PathLike[str], tokenizer: str | os.PathLike[str] | None = None
) -> dict[str, Any]:
    """Encode a corpus as the token files `output`.bin, .idx and .record.json. Returns their prefix and their counts.

    `inputs` is a file or a glob, a list of those, or a `ray.data.Dataset`, which is streamed in its own order.
    `overrides` are settings of `data` and `cluster`. `tokenizer` is as `data.tokenizer`, or `bpe:SIZE` to train one.
    """
    from raynpu.commands.prepare import prepare_corpus

    return prepare_corpus(inputs, list(overrides), os.fspath(tokenizer) if tokenizer else None, os.fspath(output))


def submit(config: Layer, *overrides: Layer, working_dir: str | None = None) -> str:
    """Start a run as a Ray job, which goes on when this process ends. Returns its name, for `attach`.

    `cluster.address` is the head's dashboard, such as http://head:8265. The job runs in a copy of `working_dir`.
    """
    layers, job = _named([config, *overrides], [])
    remote.submit(layers, [], working_dir)
    return str(job.run.name)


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
    started = time.monotonic()
    defaults = list(defaults) or remote.submitted_defaults()
    layers, job = _named(layers, defaults)
    if job.cluster.launcher == "ray" and remote.is_job_server(job.cluster.address):
        remote.submit(layers, defaults, None)
        return attach(str(job.run.name), job.cluster.address)

    def run(launcher: Launcher) -> Result:
        with driver_imports(common):
            from raynpu.driver.job import run_job

            return run_job(training_config(layers, defaults), launcher, started)

    with remote.reporting_errors():
        common = common_config(layers, defaults)
        if common.train.branch_from:
            # The launcher needs the parent's batch and layout.
            with driver_imports(common):
                common = training_config(layers, defaults)
        return drive(common, run)


def driver_imports(config: Config) -> AbstractContextManager[None]:
    """A local run's driver is on the devices' node, and may share its process with a rank."""
    is_beside_devices = config.cluster.launcher == "local" and config.cluster.device != "cpu"
    return nullcontext() if is_beside_devices else without_torch_npu()


def _named(layers: list[Layer], defaults: list[Layer], prefix: str = "") -> tuple[list[Layer], Config]:
    """Returns the layers with a generated `run.name` if they have none, and their `run` and `cluster` as a config."""
    job = job_config(layers, defaults)
    if job.run.name:
        return layers, job
    prefix = prefix or job.task.rpartition(":")[2].lower()
    name = f"run.name={prefix}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    return _named([*layers, name], defaults, prefix)
