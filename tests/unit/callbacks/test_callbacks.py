"""Callbacks, on local ranks."""

import json

import pytest
import torch

import raynpu
from raynpu import InputError, RunFailed
from raynpu.commands.export import export
from raynpu.data.order import derive_seed, sample_at
from raynpu.driver.plan import make_plan
from tests import toy
from tests.support.runs import ENGINES, TINY_LM, TOY, largest_difference

CONSTANT = {"schedule.name": "constant"}


def using(name, **arguments):
    return {"callbacks": [{"name": name if ":" in name else f"tests.support.own:{name}", "arguments": arguments}]}


def diary_of(folder, rank):
    return [json.loads(line) for line in (folder / f"{rank}.jsonl").read_text().splitlines()]


def test_every_rank_gets_every_hook_and_state_goes_through_a_resume(train, tmp_path):
    options = [TOY, using("Diary", folder=str(tmp_path)), "eval.every=2", "log.every=100"]
    train(*options, "train.steps=2", workers=2)
    run = train(*options, "train.steps=3", workers=3)
    diary = diary_of(tmp_path, 0)
    assert [(hook.partition("_")[2], step) for hook, step, *_ in diary] == [
        *[("training", 0), ("step", 1), ("step", 2), ("evaluation", 2), ("training", 2)],
        *[("training", 2), ("step", 3), ("evaluation", 3), ("training", 3)],
    ]
    assert diary_of(tmp_path, 1) == diary and diary_of(tmp_path, 2) == diary[5:]
    *_, metrics, state = diary[-1]
    assert state == {"steps": 3, "least": float("inf")}
    assert (metrics["train/loss"], metrics["val/loss"]) == (run.curve()[3], run.curve("val/loss")[3])
    assert run.curve("diary/steps") == {1: 1, 2: 2, 3: 3} and set(run.curve("diary/rank").values()) == {0.5}


def test_one_rank_saves_for_all(train):
    run = train(TOY, using("Script", code="run.save()", step=4, rank=2), workers=3)
    assert run.checkpoints() == [4, 10] and run.weights(4).keys() == run.weights(10).keys()


@pytest.mark.parametrize(("hook", "engine"), [("after_step", "ddp"), ("after_evaluation", "zero3")])
@pytest.mark.thorough
def test_one_rank_stops_all_and_the_run_is_finished(train, capsys, hook, engine):
    options = [TOY, ENGINES[engine], using("Script", code="run.stop()", step=4, rank=1, hook=hook), "log.every=3"]
    options.append("eval.every=4" if hook == "after_evaluation" else "eval.every=100")
    run = train(*options, workers=2)
    assert (run.returned.status, run.returned.step, run.result["status"]) == ("finished", 4, "finished")
    assert (list(run.curve()), list(run.curve("val/loss")), run.checkpoints()) == ([1, 3, 4], [4], [4])
    assert (run.folder / "model/model.safetensors").exists()
    assert train(*options).returned.step == 4 and "A callback stopped it" in capsys.readouterr().err
    # A job that was killed before its result takes no further step either.
    (run.folder / "result.json").unlink()
    assert train(*options).returned.step == 4
    going_on = train(*options, {"callbacks": []}, "log.every=1")
    whole = train(TOY, name="whole")
    assert going_on.curve()[10] == pytest.approx(whole.curve()[10], abs=1e-5)


@pytest.mark.parametrize("code", ["1 / 0", "raise RuntimeError('Connection refused')", "raise SystemExit(0)"])
def test_an_exception_ends_the_run_with_its_traceback_and_no_restart(train, code):
    with pytest.raises(RunFailed, match=r"(?s)Script.after_step at step 3 raised .*own\.py.*in act"):
        train(TOY, using("Script", code=code, step=3, rank=1), workers=2)
    assert not train.run().events("restarting") and train.run().result["status"] == "failed"


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero3"])
@pytest.mark.thorough
def test_a_whole_weight_can_be_read_under_any_engine(train, engine):
    logs = using("Script", code="run.log({'norm': run.weight('lm_head.weight').norm().item()})", step=4)
    run = train(TINY_LM, "model.family=llama", "model.config.vocab_size=4000", ENGINES[engine], logs, workers=2)
    assert run.curve("norm")[4] == pytest.approx(run.weights()["lm_head.weight"].norm().item(), rel=1e-5)


def test_a_change_of_weights_reaches_the_average_and_is_refused_after_the_last_checkpoint(train):
    code = "run.model.frozen.bias.data = torch.full([5], 7.0)"
    run = train(TOY, "train.ema_decay=0.01", using("Script", code=code, step=2))
    assert run.tensors()["ema/frozen.bias"].tolist() == pytest.approx([7] * 5)
    with pytest.raises(RunFailed, match="after the last checkpoint"):
        train(TOY, using("Script", code=code, step=10, hook="after_training"), name="late")


def thawed_by_plain_torch(task, steps):
    config = task.config
    torch.manual_seed(derive_seed("weights", config.run.seed))
    model = task.build_model()
    samples = task.dataset("train")
    size = config.train.batch_size
    groups = [{"params": [p], "weight_decay": 0.1 if p.ndim > 1 else 0.0} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=config.optimizer.lr, betas=config.optimizer.betas)
    for step in range(1, steps + 1):
        for module, trains in ((model.hidden, step > 3), (model.frozen, step > 3), (model.norm, step <= 6)):
            module.requires_grad_(trains)
        batch = task.collate([samples[sample_at((step - 1) * size + i, len(samples), 0)] for i in range(size)])
        (toy.summed_loss(model, batch) / task.count_targets(batch)["symbols"]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return dict(model.named_parameters()) | {"gain": model.gain}


@pytest.mark.parametrize(
    "engine", ["ddp", "fsdp", "zero2", *(pytest.param(name, marks=pytest.mark.thorough) for name in ("zero1", "zero3"))]
)
@pytest.mark.thorough
def test_freezing_and_unfreezing_give_a_plain_loops_weights(train, engine):
    options = [TOY, CONSTANT, ENGINES[engine], using("Thaw"), "checkpoint.every=2", "recovery.snapshot_every=1"]
    expected = thawed_by_plain_torch(make_plan(train.config(*options)).task, 10)
    assert largest_difference(train(*options, workers=3).weights(), expected) < 1e-5
    # At the step of a change, and between two, with other engines taking turns.
    for steps, other, workers in ((3, engine, 2), (5, "ddp", 1), (10, engine, 2)):
        run = train(*options, ENGINES[other], f"train.steps={steps}", name="resumed", workers=workers)
    assert largest_difference(run.weights(), expected) < 1e-5


@pytest.mark.parametrize(
    ("code", "rank", "engine", "said"),
    [
        ("run.model.norm.requires_grad_(False)", 1, "ddp", "norm.weight on some ranks only"),
        ("run.model.requires_grad_(False)", None, "ddp", "nothing left to train"),
        ("run.model.extra = torch.nn.Linear(2, 2)", None, "ddp", "added, removed or replaced extra.weight"),
        ("run.model.norm.weight.detach().zero_()", None, "zero1", "changed norm.weight, which under ZeRO"),
        ("run.model.norm.weight.data = 2 * run.model.norm.weight.data", None, "fsdp", "Change it in place"),
        ("run.log({'step': 3})", None, "ddp", "names other than step"),
        ("run.log_text('../x', '')", None, "ddp", "name of letters"),
    ],
)
def test_what_would_be_dropped_is_refused(train, code, rank, engine, said):
    with pytest.raises(RunFailed, match=said):
        train(TOY, ENGINES[engine], using("Script", code=code, step=2, rank=rank), workers=2)


@pytest.mark.parametrize(
    ("layer", "said"),
    [
        ({"callbacks": ["no_such_module:Mine"]}, "callbacks=no_such_module:Mine cannot be imported"),
        ({"callbacks": ["tests.toy:ToyTask"]}, "no subclass of raynpu.Callback named ToyTask"),
        ({"callbacks": ["EarlyStopping"]}, "must be package.module:Class"),
        ({"callbacks": [raynpu.EarlyStopping()]}, "must be a class"),
        (using("Diary", foldr="x"), "tests.support.own:Diary cannot be built from its arguments"),
        (using("raynpu:EarlyStopping", patience=0), "patience: Input should be greater than 0"),
    ],
)
def test_a_bad_callback_is_refused_before_anything_starts(train, layer, said):
    with pytest.raises(InputError, match=said):
        train(TOY, layer)
    assert not train.storage.exists()


def test_early_stopping_counts_across_a_resume(train):
    options = [TOY, CONSTANT, "eval.every=2", "train.steps=40"]
    losses = train(*options, name="whole").curve("val/loss")
    best = float("inf")
    since = 0
    expected = None
    for step, loss in losses.items():
        best, since = (loss, 0) if loss < best - 0.2 else (best, since + 1)
        expected = expected or (step if since == 3 else None)
    options.append({"callbacks": [{"name": raynpu.EarlyStopping, "arguments": {"patience": 3, "min_delta": 0.2}}]})
    train(*options, f"train.steps={expected - 2}")
    run = train(*options, workers=2)
    assert run.returned.step == expected < 40 and run.events("stopped_by_callback")[0]["step"] == expected
    with pytest.raises(InputError, match="needs evaluations"):
        train(*options, "eval.enabled=false", name="blind")


@pytest.mark.parametrize("engine", ["fsdp", pytest.param("zero3", marks=pytest.mark.thorough)])
def test_samples_are_transformers_own_and_leave_the_losses_alone(train, engine):
    from transformers import AutoModelForCausalLM

    options = [TINY_LM, ENGINES[engine], "optimizer.lr=0.02"]
    run = train(
        *options, using("raynpu:GenerateSamples", prompts=["The "], every=2, tokens=9, temperature=0), workers=2
    )
    assert run.curve() == train(*options, name="plain", workers=2).curve()
    tokens = AutoModelForCausalLM.from_pretrained(run.folder / "model").generate(
        torch.tensor([list(b"The ")]), max_new_tokens=9, do_sample=False
    )
    texts = sorted((run.folder / "artifacts/samples").glob("*/text.txt"))
    assert len(texts) == 2 and texts[1].read_bytes() == bytes(tokens[0].tolist())


def test_a_stored_config_imports_nothing(train, tmp_path):
    run = train(TINY_LM)
    trap = tmp_path / "imported"
    (tmp_path / "trap.py").write_text(f"open({str(trap)!r}, 'w')")
    manifest = json.loads((file := run.checkpoint() / "manifest.json").read_text())
    named = {"callbacks": ["trap:A"], "optimizer": {"name": "trap:B"}, "log": {"trackers": ["trap:C"]}}
    file.write_text(json.dumps(manifest | {"config": manifest["config"] | named}))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        assert train.evaluate(run.folder).metrics["val/loss"] == pytest.approx(run.result["metrics"]["val/loss"])
        export(str(run.folder), str(tmp_path / "export"), [], None)
        train(TINY_LM, {"train.init_from": str(tmp_path / "export")}, name="next")
        train(TINY_LM, "train.steps=5")
    assert not trap.exists() and "trap:" not in (tmp_path / "export/raynpu.json").read_text()
