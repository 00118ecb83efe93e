"""`train.tokens`, `train.phases` and `train.branch_from`."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest

from raynpu import InputError
from raynpu.diagnostics.inspection import summarize
from raynpu.driver.plan import make_plan
from raynpu.sources.source import open_task
from raynpu.tasks import create_task
from raynpu.tasks.batches import training_batches
from tests.support.lm.tiny import save_tokenizer
from tests.support.runs import ENGINES, TINY_LM, TOY, largest_difference, overrides, run_raynpu, stored_in

PHASES = [
    {"from_step": 4, "batch_size": 7, "weights": {"upper": 3}},
    {"from_step": 6, "seq_len": 24, "batch_size": 3},
]
thorough = pytest.mark.thorough


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """Random letters, so that a sample's text tells its corpus and its place."""
    folder = tmp_path_factory.mktemp("corpora")
    random = np.random.default_rng(0)
    for name, first, size in (("lower", "a", 4801), ("upper", "A", 3201), ("digits", "0", 1601), ("held", "a", 99)):
        letters = random.integers(ord(first), ord(first) + 10, size, dtype=np.uint8)
        (folder / f"{name}.txt").write_bytes(letters.tobytes())
    return folder


@pytest.fixture(scope="module")
def settings(corpora):
    weights = {"lower": 3, "upper": 1, "digits": 0}
    train = [{"path": str(corpora / f"{name}.txt"), "weight": weight} for name, weight in weights.items()]
    val = [{"path": str(corpora / f"{name}.txt")} for name in ("held", "digits")]
    return TINY_LM | {
        "data": {"train": train, "val": val, "seq_len": 16},
        "train": {"steps": 8, "batch_size": 4, "micro_batch_size": 2},
        "optimizer.lr": 0.003,
        "schedule": {"name": "constant", "warmup_steps": 2},
    }


@pytest.fixture(scope="module")
def planned(module_train, settings):
    return module_train(settings, {"train.phases": PHASES, "checkpoint.at": [4]}, name="planned")


@pytest.fixture(scope="module")
def trunk(module_train, settings):
    return module_train(settings, {"train.steps": 5, "checkpoint.at": [3]}, name="trunk", workers=2)


def texts_by_step(train, *layers, steps):
    batches = training_batches(create_task(train.config(*layers)), 1, 0)
    rows = [[row for micro_batch in batches[index] for row in micro_batch.data["inputs"]] for index in range(steps)]
    return [[bytes(row.tolist()).decode() for row in step] for step in rows]


def after(step, run):
    return {taken: loss for taken, loss in run.curve().items() if taken > step}


@pytest.mark.parametrize(
    "engine", ["zero2", *(pytest.param(name, marks=thorough) for name in ("zero1", "zero3", "fsdp"))]
)
def test_a_phase_that_is_added_on_resume_gives_the_planned_losses(train, settings, planned, engine):
    train(settings, "train.steps=3", workers=3)
    run = train(settings, ENGINES[engine], {"train.phases": PHASES}, workers=2)
    assert len(run.events("resumed")) == 1 and largest_difference(run.curve(), planned.curve()) < 1e-5


def test_a_branch_gives_the_planned_losses_and_leaves_its_parent_alone(module_train, planned, trunk):
    before = trunk.files()
    branch = module_train({"train": {"branch_from": "trunk@3", "steps": 8, "phases": PHASES}}, name="branch", workers=3)
    assert largest_difference(branch.curve(), after(3, planned)) < 1e-5
    assert largest_difference(after(3, trunk), {step: planned.curve()[step] for step in (4, 5)}) > 1e-2
    assert trunk.files() == before and branch.events("branched")[0]["step"] == 3


def test_a_branch_keeps_its_parents_phases_and_outlives_it(train, planned, tmp_path):
    parent = shutil.copytree(planned.folder, tmp_path / "parent")
    train({"train": {"branch_from": f"{parent}@4", "steps": 6}})
    shutil.rmtree(parent)
    branch = train({"train": {"branch_from": f"{parent}@4", "steps": 8}}, workers=2)
    assert largest_difference(branch.curve(), after(4, planned)) < 1e-5


def test_a_branch_anneals_by_its_own_schedule(module_train, trunk):
    annealing = {"train": {"branch_from": "trunk@3", "steps": 6}, "schedule": {"name": "wsd", "decay_steps": 3}}
    branch = module_train(annealing, name="annealed")
    rates = list(branch.curve("train/lr").values())
    assert rates == sorted(set(rates), reverse=True) and rates[-1] < trunk.curve("train/lr")[5] / 2
    assert branch.curve()[4] == pytest.approx(trunk.curve()[4], abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "name", "message"),
    [
        ({"branch_from": "trunk@2"}, "new", "no checkpoint of step 2. It has 3, 5"),
        ({"branch_from": "trunk@5"}, "new", "counts its parent's steps too"),
        ({"branch_from": "trunk@3", "batch_size": 8}, "new", "train.batch_size was 4"),
        ({"branch_from": "trunk@3", "phases": [{"from_step": 3, "batch_size": 8}]}, "new", "differ from step 3 on"),
        ({"branch_from": "trunk@3", "steps": 9}, "trunk", "exists and is no branch"),
    ],
)
def test_a_branch_that_cannot_go_on_from_its_parent_is_refused(module_train, trunk, changes, name, message):
    with pytest.raises(InputError, match=message):
        module_train({"train": changes}, name=name)
    assert not module_train.run("new").folder.exists()


@pytest.mark.parametrize(
    "phases",
    [[], PHASES[:1], [PHASES[0] | {"weights": {"upper": 2}}, PHASES[1]], [PHASES[0], PHASES[1] | {"seq_len": 20}]],
)
def test_a_phase_that_has_been_taken_cannot_change(module_train, settings, planned, phases):
    with pytest.raises(InputError, match=r"train\.phases or their data differ from step [46] on"):
        module_train(settings, {"train": {"phases": phases, "steps": 12}}, name="planned")


def test_a_branchs_settings_are_checked_on_top_of_its_parents(train):
    custom = {"name": "torch.optim:RMSprop", "lr": 0.02, "arguments": {"alpha": 0.5}}
    stopping = {"callbacks": [{"name": "raynpu:EarlyStopping", "arguments": {"patience": 2, "min_delta": 9}}]}
    own = {"optimizer": custom, "schedule": {"name": "cosine", "decay_steps": 99}, "eval.every": 1, "train.steps": 2}
    train(TOY, own, stopping, ENGINES["zero1"], name="parent")
    branch = {"task": TOY["task"], "train": {"branch_from": "parent", "steps": 9}, "optimizer.name": custom["name"]}
    config = train.config(branch, "engine.offload_optimizer=true", "schedule.name=wsd")
    assert (config.optimizer.lr, config.optimizer.arguments) == (0.02, {"alpha": 0.5})
    assert config.engine.offload_optimizer and config.schedule.decay_steps != 99
    assert train(branch, stopping).last_step == 4
    with pytest.raises(InputError, match="only one of them"):
        train(branch, "train.init_from=parent", name="both")


@pytest.mark.parametrize("key", ["branch_from", "init_from"])
@pytest.mark.thorough
def test_a_run_keeps_its_tokenizer_when_its_parent_is_replaced(train, tmp_path, key):
    save_tokenizer(tmp_path / "first", chat_template="{{ 1 }}")
    parent = train(TINY_LM, {"data.tokenizer": str(tmp_path / "first"), "train.steps": 1}, name="parent")
    layers = {"data": TINY_LM["data"], "train": {key: "parent", "batch_size": 4}, "eval.enabled": False}
    train(layers, "train.steps=2")
    (parent.folder / "tokenizer/chat_template.jinja").write_text("{{ 2 }}")
    run = train(layers, "train.steps=3")
    assert (run.folder / "model/chat_template.jinja").read_text() == "{{ 1 }}"
    assert not any("data.tokenizer" in event["changed"] for event in run.events("resumed"))


def test_a_corpus_that_is_added_for_later_changes_neither_loss(train, corpora):
    used = [str(corpora / "lower.txt"), str(corpora / "upper.txt")]
    later = {"path": str(corpora / "digits.txt"), "weight": 0}
    plain, more = (
        train(TINY_LM, {"data.train": listed}, name=f"of-{len(listed)}") for listed in (used, [*used, later])
    )
    assert plain.curve() == more.curve() and plain.curve("val/loss") == more.curve("val/loss")


@thorough
def test_a_branch_starts_from_the_command_line_and_names_its_parent_in_mlflow(train, tmp_path):
    from mlflow import MlflowClient

    tracked = {"mlflow": {"enabled": True, "uri": f"sqlite:///{tmp_path}/mlflow.db"}, "task": TOY["task"]}
    parent = train(TOY, tracked, {"optimizer": {"name": "sgd"}}, name="parent")
    branch = {"train": {"branch_from": "parent@10", "steps": 12}, "optimizer.momentum": 0, "cluster.launcher": "local"}
    done = run_raynpu("train", *stored_in(train.storage, branch, tracked))
    assert done.returncode == 0, done.stderr
    tags = MlflowClient(tracked["mlflow"]["uri"]).get_run(train.run().result["mlflow_run_id"]).data.tags
    assert tags["raynpu.source_run_id"] == parent.result["mlflow_run_id"] and list(train.run().curve()) == [11, 12]


def test_a_step_of_a_run_is_a_source(module_train, planned):
    assert summarize(f"{planned.folder}@4")["step"] == open_task(f"{planned.folder}@4", [])[0].step == 4
    scores = module_train.evaluate(planned.folder).metrics
    assert scores == pytest.approx({name: planned.result["metrics"][name] for name in scores}, abs=1e-5)
    assert {"val/loss/held", "val/loss/digits"} <= scores.keys()
    assert json.loads((planned.folder / "model/config.json").read_text())["max_position_embeddings"] == 24


def test_samples_are_contiguous_text_in_each_phases_shape_and_shares(train, settings, corpora):
    phases = [{"from_step": 4, "batch_size": 10, "weights": {"digits": 1}}, {"from_step": 6, "seq_len": 40}]
    steps = texts_by_step(train, settings, {"train.phases": phases}, steps=8)
    assert [(len(step), len(step[0])) for step in steps] == [(4, 16)] * 3 + [(10, 16)] * 2 + [(10, 40)] * 3
    assert steps[:3] == texts_by_step(train, settings, steps=3)
    whole = {name: (corpora / f"{name}.txt").read_text() for name in ("lower", "upper", "digits")}
    for step in steps[3:]:
        sources = Counter(name for text in step for name in whole if text in whole[name])
        assert sources == {"lower": 6, "upper": 2, "digits": 2}


def test_new_weights_repeat_nothing_until_a_corpus_runs_out(train, settings):
    phases = [{"from_step": 21, "weights": {"lower": 0}}, {"from_step": 31, "weights": {"lower": 1, "upper": 0}}]
    texts = [text for step in texts_by_step(train, settings, {"train.phases": phases}, steps=120) for text in step]
    seen, later = ([text for text in part if text.islower()] for part in (texts[:80], texts[80:]))
    left = 300 - len(set(seen))
    assert len({*seen, *later[:left]}) == 300 and len(later) > left


@pytest.mark.parametrize("phase", [{"seq_len": 32}, {"weights": {"upper": 9}}, {"batch_size": 8}])
def test_the_plans_share_of_repeats_is_what_the_run_repeats(train, settings, corpora, phase):
    layers = settings, {"train": {"steps": 100, "phases": [{"from_step": 51, **phase}]}}
    summary = make_plan(train.config(*layers)).summary()
    seen = Counter()
    whole = (corpora / "lower.txt").read_text() + (corpora / "upper.txt").read_text()
    for text in (text for step in texts_by_step(train, *layers, steps=100) for text in step):
        seen.update(range(whole.index(text), whole.index(text) + len(text)))
    assert summary["tokens"] == seen.total() == sum(phase["tokens"] for phase in summary["phases"])
    assert summary["repeated"] == pytest.approx(1 - len(seen) / seen.total(), abs=0.03)
    lower = sum(count for place, count in seen.items() if place < 4801)
    assert summary["sources"][0]["epochs"] == pytest.approx(lower / 4800, rel=0.06)


@pytest.mark.parametrize(("tokens", "steps"), [(192, 3), (193, 4), (416, 5), (417, 6), (1e4, 139)])
def test_a_length_in_tokens_ends_at_the_first_step_that_reaches_it(train, settings, tokens, steps):
    assert make_plan(train.config(settings, {"train": {"tokens": tokens, "phases": PHASES}})).steps == steps


@pytest.mark.slow
@pytest.mark.thorough
def test_plan_prints_the_phases_and_the_sources(settings):
    done = run_raynpu("plan", *overrides(settings, {"train.phases": PHASES}))
    expected = [
        "steps 1 to 3: 4 x 16, 192 tokens",
        "steps 6 to 8: 3 x 24, 216 tokens",
        "upper: 268 tokens, 0.08 epochs",
    ]
    assert done.returncode == 0 and all(line in done.stdout for line in [*expected, "seen before"]), done


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"train.phases": [{"from_step": 2, "weights": {"uper": 1}}]}, "'uper'.* are: lower, upper, digits"),
        ({"train.phases": [{"from_step": 2, "weights": {"lower": 0, "upper": 0}}]}, "a weight above 0"),
        ({"train.phases": [{"from_step": 2, "seq_len": 4000}]}, "fewer than one sample"),
        ({"train.phases": PHASES[::-1]}, "in the order of their steps"),
        ({"train.phases": PHASES, "model.family": "gpt2"}, "State model.config.n_positions"),
    ],
)
def test_a_phase_that_cannot_be_honoured_is_refused(train, settings, layer, message):
    with pytest.raises(InputError, match=message):
        make_plan(train.config(settings, layer))


def test_any_task_may_change_its_batch_and_nothing_else(train):
    larger = train(TOY, {"train": {"steps": 3, "batch_size": 2, "phases": [{"from_step": 1, "batch_size": 7}]}})
    assert largest_difference(larger.curve(), train(TOY, "train.steps=3", name="plain").curve()) == 0
    with pytest.raises(InputError, match="seq_len"):
        make_plan(train.config(TOY, {"train.phases": [{"from_step": 2, "seq_len": 8}]}))
