"""What a job changes when a device is out of memory. tests/integration/ascend/test_memory.py has the real allocator."""

import socket
import subprocess
import sys

import pytest
import yaml

import raynpu
from raynpu import RunFailed
from raynpu.driver.plan import make_plan
from raynpu.tasks import create_task
from raynpu.tasks.additivity import term_that_depends_on_the_split
from tests.support.memory import cramp
from tests.support.runs import ENGINES, QUIET, TOY, Run, largest_difference, stored_in

# A sample is 16 tokens in each of 4 layers.
SAMPLE = 16 * 4
LM = {
    "model": {"family": "llama", "config": {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}},
    "data": {"train": "builtin://python-docs", "seq_len": 16},
    "train": {"steps": 6, "batch_size": 4},
    "schedule.name": "constant",
    "eval.max_samples": 8,
    "recovery.max_failures": 0,
}
MICRO_BATCH = "train.micro_batch_size"
RECOMPUTING = "engine.activation_checkpointing"


def changes(run):
    return [(event["step"], event["changed"]) for event in run.events("out_of_memory")]


def assert_same_results(run, roomy):
    assert largest_difference(run.curve(), roomy.curve()) < 1e-5
    assert run.curve("val/loss")[6] == pytest.approx(roomy.curve("val/loss")[6], abs=1e-5)
    assert not run.events("suspected") and not run.events("excluded")


@pytest.fixture(scope="module")
def roomy(module_train):
    return module_train(LM, name="roomy")


def test_a_run_takes_a_smaller_micro_batch_then_recomputes_and_a_resume_goes_on_from_there(train, roomy):
    run = train(LM, cramp(training=SAMPLE * 2, from_step=2, rank=0), "train.steps=3")
    assert changes(run) == [(2, {MICRO_BATCH: 2})]
    assert yaml.safe_load((run.folder / "config.yaml").read_text())["train"]["micro_batch_size"] == 2
    # The stored config holds every key now, and still none of these is the user's.
    run = train(LM, cramp(training=SAMPLE * 0.8, from_step=5))
    assert changes(run)[1:] == [(5, {MICRO_BATCH: 1}), (5, {RECOMPUTING: 0.25})]
    assert not run.events("failure")
    assert_same_results(run, roomy)


@pytest.mark.thorough
def test_what_the_user_has_set_is_kept_also_by_a_later_job(train):
    train(LM, "train.steps=1", f"{MICRO_BATCH}=2", f"{RECOMPUTING}=false")
    kept = rf"(?s)you have set: {MICRO_BATCH}=2 {RECOMPUTING}=false.*`raynpu plan` finds that this layout fits: \w"
    with pytest.raises(RunFailed, match=kept):
        train("train.steps=2", cramp(training=SAMPLE))
    assert changes(train.run()) == []
    run = train("train.steps=2", cramp(training=SAMPLE), f"{MICRO_BATCH}=null")
    assert changes(run) == [(2, {MICRO_BATCH: 2}), (2, {MICRO_BATCH: 1})]


@pytest.mark.thorough
def test_changes_that_do_not_help_are_taken_back(train):
    with pytest.raises(RunFailed, match=rf"(?s)does not fit with .*{RECOMPUTING}=true.*`raynpu plan` finds"):
        train(LM, "train.batch_size=2", cramp(training=1))
    tried = [value for _, changed in changes(train.run()) for value in changed.values()]
    stored = yaml.safe_load((train.run().folder / "config.yaml").read_text())
    assert tried == [1, 0.25, 0.5, 0.75, True]
    assert (stored["train"]["micro_batch_size"], stored["engine"]["activation_checkpointing"]) == (None, False)


@pytest.mark.thorough
def test_a_longer_phase_and_an_evaluation_each_get_their_own_micro_batch(train):
    longer = {"train.phases": [{"from_step": 4, "seq_len": 32}]}
    run = train(LM, longer, ENGINES["fsdp"], cramp(training=SAMPLE * 2, evaluation=SAMPLE), workers=2)
    assert changes(run) == [(4, {MICRO_BATCH: 2}), (6, {"eval.micro_batch_size": 1})]
    assert_same_results(run, train(LM, longer, name="roomy"))


@pytest.mark.thorough
def test_dropout_keeps_its_micro_batch_and_so_its_losses(train):
    dropout = "model.config.attention_dropout=0.3"
    run = train(LM, dropout, cramp(training=SAMPLE * 3))
    assert changes(run) == [(1, {RECOMPUTING: 0.25}), (1, {RECOMPUTING: 0.5})]
    assert_same_results(run, train(LM, dropout, name="roomy"))


@pytest.mark.parametrize(
    ("task", "reason"),
    [
        ("WithBatchNorm", "BatchNorm, as in norm"),
        pytest.param("Contrastive", "not the sum", marks=pytest.mark.thorough),
    ],
)
def test_a_micro_batch_that_would_change_the_results_is_left_alone(train, task, reason):
    toy = TOY | {"task": f"tests.support.memory:{task}"}
    with pytest.raises(RunFailed, match=f"would change the results, since .*{reason}"):
        train(toy, cramp(training=9))
    assert changes(train.run()) == []


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("layer", "effect"),
    [
        ({"model": {"family": "gpt2", "config": {"n_layer": 1, "n_embd": 8, "n_head": 1}}}, "dropout"),
        ({"model": {"family": "gpt_neox", "config": {"num_hidden_layers": 1}}}, None),
        ({"task": "segmentation", "model": {"arch": "unet", "norm": "frozen"}}, "BatchNorm"),
        ({"task": "segmentation", "model": {"arch": "unet", "norm": "group"}}, None),
    ],
)
def test_a_stock_model_says_whether_its_micro_batch_matters(train, layer, effect):
    data = {"layout": "shapes", "crop_size": 64} if "task" in layer else LM["data"]
    found = make_plan(train.config(layer, {"data": data})).task.model_spec.micro_batch_effect()
    assert found is None if effect is None else found.startswith(effect)


@pytest.mark.parametrize(("salt", "term"), [(0, None), (1, "symbols")])
def test_a_loss_is_tried_with_values_of_its_reference(train, salt, term):
    task = create_task(train.config(TOY | {"task": "tests.support.memory:Referenced", "data.salt": salt}))
    assert term_that_depends_on_the_split(task) == term


def test_a_single_worker_goes_on_in_its_process_and_takes_earlier_steps_again_only_once(tmp_path, roomy, one_thread):
    place = {"run": {"name": "run", "storage": str(tmp_path)}, "cluster": {"launcher": "local", "device": "cpu"}}
    raynpu.train(LM, QUIET, place, cramp(training=SAMPLE, from_step=4))
    run = Run(tmp_path / "run")
    assert changes(run) == [(4, {MICRO_BATCH: 2}), (4, {MICRO_BATCH: 1})]
    assert [event["step"] for event in run.events("resumed")] == [3]
    assert_same_results(run, roomy)


@pytest.mark.thorough
def test_under_torchrun_a_rank_that_waits_for_the_one_without_memory_goes_on_too(tmp_path, roomy):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
    cramped = cramp(training=SAMPLE, from_step=3, rank=1)
    cluster = {"cluster": {"launcher": "local", "device": "cpu"}, "recovery.device_timeout_s": 20}
    settings = stored_in(tmp_path, LM, ENGINES["fsdp"], cramped, cluster)
    done = subprocess.run([*torchrun, "-m", "raynpu", "train", *settings], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    assert changes(Run(tmp_path / "run")) == [(3, {MICRO_BATCH: 1})]
    assert_same_results(Run(tmp_path / "run"), roomy)
