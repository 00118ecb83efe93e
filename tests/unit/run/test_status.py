"""`raynpu status`, and the report of a failed run."""

import json
import shutil

import pytest

from raynpu import RunFailed, cli
from raynpu.driver.supervisor import Supervisor
from tests.support.accidents import at_step
from tests.support.runs import ROOT, TOY
from tests.unit.driver.test_recovery import BASE, faults


def status(capsys, *arguments, code=0):
    capsys.readouterr()
    with pytest.raises(SystemExit) as ending:
        cli.main(["status", *map(str, arguments)])
    printed = capsys.readouterr()
    assert ending.value.code == code, printed.err
    return json.loads(printed.out) if "--json" in arguments else printed.out + printed.err


def test_a_live_and_then_finished_run(train, tmp_path, capsys, monkeypatch):
    live = {}
    kill = faults({"kind": "kill", "at": 5, "rank": 1, "once": str(tmp_path / "struck")})
    monkeypatch.setattr("raynpu.driver.recorder._RESULT_EVERY_S", 0)
    at_step(monkeypatch, 9, lambda: live.update(status(capsys, train.run().folder, "--json")))
    run = train(*BASE, kill, "data.step_s=0.02", "train.steps=12", workers=2)
    assert (live["state"], live["step"], live["steps"], live["workers"]) == ("running", 8, 12, 2)
    assert live["seconds_left"] == pytest.approx(4 * run.curve("perf/step_s")[8])
    ended = status(capsys, "run", f"run.storage={train.storage}", "--json")
    assert (ended["state"], ended["last_checkpoint"]["step"], ended["excluded"]) == ("finished", 12, [])
    assert ended["goodput"] == pytest.approx(run.result["metrics"]["perf/goodput"], rel=0.1)
    assert [(restart["cause"], restart["rank"], restart["step"]) for restart in ended["restarts"]] == [("killed", 1, 5)]
    text = status(capsys, run.folder)
    assert all(part in text for part in ("12 of 12", "samples/s", "1 (1 killed)", "SIGKILL", "Goodput"))


def test_a_failed_run_has_one_report_with_every_ranks_stack(train, capsys):
    with pytest.raises(RunFailed, match=r"failure-report\.txt"):
        train(
            *BASE, faults({"kind": "hang", "at": 2}), {"recovery": {"hang_timeout_s": 2, "max_failures": 0}}, workers=3
        )
    facts = status(capsys, train.run().folder, "--json")
    assert facts["state"] == "failed" and "is stuck at step 2" in facts["error"]
    with open(facts["failure_report"]) as report:
        stacks = dict(section.split("\n", 1) for section in report.read().split("== ")[1:])
    assert "sleep_for_good" in stacks["Stack of rank 0"] and "backward" in stacks["Stack of ranks 1-2"]


SELDOM_LOGGED = {"log.every": 100, "checkpoint.every": 0, "recovery": {"hang_timeout_s": 3, "max_failures": 0}}


def test_during_a_hang_the_step_is_the_last_one_and_the_loss_its_own(train, capsys, monkeypatch):
    during = []
    announce = Supervisor._on_failure

    def on_failure(*arguments):
        during.append(status(capsys, train.run().folder, "--json"))
        announce(*arguments)

    monkeypatch.setattr(Supervisor, "_on_failure", on_failure)
    with pytest.raises(RunFailed, match="stuck at step 7"):
        train(*BASE, SELDOM_LOGGED, faults({"kind": "hang", "at": 7}))
    loss = train(*BASE, name="whole").curve()[6]
    assert [(facts["state"], facts["step"], facts["loss"]) for facts in during] == [("running", 6, loss)]


def test_after_a_rank_is_killed_the_step_is_the_last_one(train, capsys):
    with pytest.raises(RunFailed, match="SIGKILL"):
        train(*BASE, SELDOM_LOGGED, faults({"kind": "kill", "at": 7}))
    assert status(capsys, train.run().folder, "--json")["step"] == 6


def test_after_the_driver_is_killed_the_step_is_the_last_that_it_logged(train, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("raynpu.driver.recorder._RESULT_EVERY_S", 1e9)
    left = shutil.ignore_patterns("lease.json", "checkpoints")
    at_step(monkeypatch, 8, lambda: shutil.copytree(train.run().folder, tmp_path / "killed", ignore=left))
    run = train(TOY)
    facts = status(capsys, tmp_path / "killed", "--json")
    assert (facts["state"], facts["step"], facts["loss"]) == ("killed", 7, run.curve()[7])


def test_a_run_whose_job_was_killed_or_that_an_earlier_release_left(train, tmp_path, capsys):
    run = train(TOY)
    (run.folder / "result.json").write_text(json.dumps(run.result | {"status": "running"}))
    assert status(capsys, run.folder, "--json")["state"] == "killed"
    shutil.copytree(ROOT / "tests/stored/stopped-lm/run", tmp_path / "old")
    old = status(capsys, tmp_path / "old", "--json")
    assert old["state"] == "interrupted" and old["last_checkpoint"]["step"] == old["step"] < old["steps"]


def test_what_is_no_run_is_refused_and_not_created(tmp_path, capsys):
    assert "is not a run folder" in status(capsys, tmp_path / "absent", code=2)
    assert not (tmp_path / "absent").exists()
