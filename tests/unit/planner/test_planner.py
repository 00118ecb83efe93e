"""`raynpu plan` on models and clusters that are not here. benchmarks/layouts.py measures what it estimates."""

import random
import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from raynpu import InputError, cli
from raynpu.api import training_config
from raynpu.config.loading import load_config
from raynpu.driver.plan import make_plan
from raynpu.models.causal_lm.cost import sample_cost
from raynpu.models.lora.layers import add_adapters
from raynpu.models.lora.mixture import MixtureParts
from raynpu.models.lora.schema import LoraConfig
from raynpu.planner.layout import Layout
from raynpu.tasks import section_types
from tests.support.lm.tiny import tiny_config
from tests.support.runs import ROOT, TINY_LM, run_raynpu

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


def random_model(chance, family, lora_rank):
    """Eager attention and a loop over the experts, whose products torch can count."""
    sizes = {"num_hidden_layers": chance.randint(2, 3), "tie_word_embeddings": chance.random() < 0.5}
    if family != "llama":
        experts = {"qwen3_moe": "num_experts", "mixtral": "num_local_experts", "deepseek_v3": "n_routed_experts"}
        sizes |= {experts[family]: chance.choice([4, 16, 64]), "num_experts_per_tok": chance.randint(1, 3)}
    config = tiny_config(family, **sizes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")
    if lora_rank:
        options = LoraConfig(rank=lora_rank, target_modules=["o_proj"])
        add_adapters(model, list(model.model.layers), options, MixtureParts())
    return model


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "mixtral", "deepseek_v3"])
@pytest.mark.parametrize("seed", range(2))
def test_flops_are_those_that_torch_counts_and_grow_with_the_work(family, seed):
    tokens = random.Random(seed).randint(8, 40)
    flops = {}
    for rank in (1, 4, None):
        model = random_model(random.Random(f"{family} {seed}"), family, rank)
        cost = sample_cost(model, tokens)
        embedded = torch.randn(1, tokens, model.config.hidden_size, requires_grad=True)
        with FlopCounterMode(display=False) as counter:
            logits = model(inputs_embeds=embedded, use_cache=False).logits
            forward = counter.get_total_flops()
            logits.sum().backward()
        # The rotary embedding's angles are one small product more.
        assert cost.forward_flops == pytest.approx(forward, rel=1e-3)
        assert cost.flops == pytest.approx(counter.get_total_flops(), rel=1e-3)
        assert sample_cost(model, tokens + 1).flops > cost.flops
        flops[rank] = cost.flops
    assert 0 < flops[1] < flops[4] < flops[None]


def test_experts_that_are_not_stacked_give_no_count_rather_than_a_wrong_one():
    with torch.device("meta"):
        assert sample_cost(AutoModelForCausalLM.from_config(tiny_config("dbrx")), 8).flops is None


def test_lora_on_a_mixture_is_quicker_than_full_training_and_is_ranked_by_its_time():
    recipe = ROOT / "configs/pretrain/qwen3-30b-a3b.yaml"
    lora = ["model.lora.rank=16", "train.init_from=base"]
    undivided = ["engine.tensor_parallel=1", "model.config.num_hidden_layers=16"]
    whole, adapted = (
        make_plan(load_config([recipe, *undivided, *more], section_types), needs_data=False).summary()
        for more in ([], lora)
    )
    assert 0.6 < adapted["flops_per_step"] / whole["flops_per_step"] < 0.8
    assert adapted["checkpoint_mb"] == 12 * adapted["trainable_parameters"] / 2**20
    seconds = [row["seconds_per_step"] for row in adapted["layouts"]]
    assert 0 < seconds[0] <= 1.02 * min(seconds) and seconds[0] < whole["layouts"][0]["seconds_per_step"]
    assert all(0 < row["mfu"] <= 0.6 for row in adapted["layouts"])


def test_a_much_faster_layout_is_named_first(capsys):
    slow = ["engine.shard_over=all", "cluster.network_gb_s=0.5"]
    with pytest.raises(SystemExit):
        cli.main(["plan", str(ROOT / "configs/pretrain/qwen3-8b.yaml"), *slow])
    printed = capsys.readouterr().out
    headline, overrides = printed.splitlines()[:2]
    assert "times as fast" in headline and all(part in printed for part in ("tokens/s, MFU", "\nCheckpoint"))
    better = summary_of("qwen3-8b", *slow, *overrides.split())
    assert better["faster"] is None and f"about {better['seconds_per_step']:.3g} s a step" in headline


def test_a_checkpoint_has_the_planned_size(train):
    options = [TINY_LM, {"train": {"steps": 1, "ema_decay": 0.9}, "eval.enabled": False}]
    stored = sum(tensor.nbytes for tensor in train(*options).tensors().values())
    assert make_plan(train.config(*options)).summary()["checkpoint_mb"] * 2**20 == stored


def test_one_device_takes_its_operations_over_its_rate():
    alone = [
        "cluster.workers=1",
        "engine.name=ddp",
        "engine.activation_checkpointing=false",
        "cluster.matmul_tflops=100",
    ]
    summary = summary_of("qwen3-0.6b", *alone)
    assert summary["seconds_per_step"] == pytest.approx(summary["flops_per_step"] / 60e12)
    assert summary["mfu"] == pytest.approx(0.6)
    assert summary["tokens_per_s"] == pytest.approx(summary["tokens"] / (summary["days"] * 86400))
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
@pytest.mark.thorough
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
        [sys.executable, "-m", "tests.support.full_size", path, str(rank)], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    plan = make_plan(training_config([path]), needs_data=False)
    layout = Layout(plan.config, plan.size, plan.config.engine, plan.config.cluster.workers, 1)
    assert int(done.stdout.split()[-1]) == pytest.approx(layout.stages[-1].local_parameters, rel=1e-4)
