"""`raynpu plan` on models and clusters that are not here. benchmarks/layouts.py measures what it estimates."""

import subprocess
import sys

import pytest

from raynpu import InputError
from raynpu.api import training_config
from raynpu.driver.plan import make_plan
from raynpu.planner.layout import Layout
from tests.runs import ROOT, run_raynpu

RECIPES = {"qwen3-30b-a3b": 30_532_122_624, "qwen3-32b-32k": 32_762_123_264, "llama-70b": 70_553_706_496}


def summary_of(recipe, *overrides):
    return make_plan(
        training_config([ROOT / f"configs/pretrain/{recipe}.yaml", *overrides]), needs_data=False
    ).summary()


@pytest.mark.parametrize(("recipe", "parameters"), RECIPES.items())
def test_a_large_recipe_has_its_published_size_and_fits(recipe, parameters):
    summary = summary_of(recipe)
    assert summary["parameters"] == parameters and summary["fits"]
    assert summary["days"] == pytest.approx(summary["seconds_per_step"] * summary["steps"] / 86400)


def test_each_ranked_layout_is_accepted_and_has_the_figures_that_were_listed():
    layouts = summary_of("qwen3-30b-a3b")["layouts"]
    assert len(layouts) > 2 and layouts[0]["seconds_per_step"] <= layouts[-1]["seconds_per_step"] * 1.02
    for row in (layouts[0], layouts[-1]):
        summary = summary_of("qwen3-30b-a3b", *row["overrides"])
        assert summary["fits"] and summary["memory_mb"]["total"] == row["memory_mb"]
        assert (summary["seconds_per_step"], summary["sent_mb"]["total"]) == (row["seconds_per_step"], row["sent_mb"])


def test_one_device_takes_its_operations_over_its_rate():
    alone = [
        "cluster.workers=1",
        "engine.name=ddp",
        "engine.activation_checkpointing=false",
        "cluster.matmul_tflops=100",
    ]
    summary = summary_of("qwen3-0.6b", *alone)
    assert summary["seconds_per_step"] == pytest.approx(summary["flops_per_step"] / 60e12)
    assert summary["sent_mb"] == {"total": 0} and summary["bubble"] == 0


def test_a_slow_network_holds_up_what_crosses_it():
    summary = summary_of("qwen3-8b", "engine.shard_over=all", "cluster.network_gb_s=0.01")
    assert summary["seconds_per_step"] == pytest.approx(summary["sent_mb"]["total"] * 2**20 / 1e7)


def test_the_last_stage_has_fewer_layers_and_interleaving_shrinks_the_bubble():
    summary = summary_of("qwen3-8b", "engine.pipeline_parallel=4", "train.micro_batch_size=8")
    # The output layer has the weights of 3.2 layers.
    assert summary["pipeline_layers"] == [10, 10, 10, 6] and summary["bubble"] == 3 / (8 + 3)
    interleaved = summary_of(
        "qwen3-8b", "engine.pipeline_parallel=4", "train.micro_batch_size=8", "engine.pipeline_chunks=2"
    )
    assert interleaved["bubble"] == 3 / (16 + 3)


def test_training_and_a_length_in_epochs_need_data():
    config = training_config([ROOT / "configs/pretrain/qwen3-8b.yaml"])
    with pytest.raises(InputError, match="nothing to train on"):
        make_plan(config)
    with pytest.raises(InputError, match="epochs needs the data"):
        summary_of("qwen3-8b", "train.epochs=1")


@pytest.mark.slow
def test_the_command_states_its_assumptions():
    done = run_raynpu("plan", ROOT / "configs/pretrain/llama-70b.yaml", "cluster.node_gb_s=56")
    assert done.returncode == 0, done.stderr
    assert "cluster.matmul_tflops=280 (assumed), cluster.node_gb_s=56, " in done.stdout
    assert "no data" in done.stdout and "Layouts that fit" in done.stdout


@pytest.mark.thorough
@pytest.mark.parametrize(("recipe", "rank"), [("qwen3-30b-a3b", 13), ("qwen3-32b-32k", 37), ("llama-70b", 255)])
def test_a_rank_of_a_large_recipe_takes_a_step_and_updates_the_planned_share(recipe, rank):
    path = ROOT / f"configs/pretrain/{recipe}.yaml"
    done = subprocess.run(
        [sys.executable, "-m", "tests.full_size", path, str(rank)], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    plan = make_plan(training_config([path]), needs_data=False)
    layout = Layout(plan.config, plan.size, plan.config.engine, plan.config.cluster.workers, 1)
    assert int(done.stdout.split()[-1]) == pytest.approx(layout.stages[-1].held, rel=1e-4)
