"""The recovery policy, driven with no process."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raynpu.distributed.rank_info import Place
from raynpu.driver.recovery.failure import Failure
from raynpu.driver.recovery.policy import (
    FailedAttempt,
    History,
    after_check,
    after_failure,
    after_step,
    after_straggler,
    without_suspicions,
)

A0 = Place("a", "0")
A1 = Place("a", "1")
A2 = Place("a", "2")
B0 = Place("b", "0")
CHIP_FAULT = "RuntimeError: EZ9999: the task failed"


def failed(place, step, cause="error", text=CHIP_FAULT, resumed_from=None, devices_may_be_busy=False, **facts):
    suspects = frozenset(place if isinstance(place, set) else [place])
    failure = Failure(cause, text, None, step, suspects=suspects, **facts)
    start = max(step - 1, 0) if resumed_from is None else resumed_from
    return FailedAttempt(failure, start if step else None, step - 1 if step - 1 > start else None, devices_may_be_busy)


def killed(place, step):
    return failed(place, step, "killed", "its process was killed by SIGKILL.", from_outside=True)


def decide(*failed_attempts, limit="auto", spare=True, history=None):
    """The decision on the last, where the run went on after each before it."""
    history = history or History()
    decision = None
    for one in failed_attempts:
        assert decision is None or decision.action != "stop"
        decision = after_failure(history, one, limit, lambda places: spare or not places)
        history = decision.history
    return decision


def proven(history):
    return {exclusion.place for exclusion in history.exclusions if exclusion.confirm_after_step is None}


def test_one_failure_blames_nothing():
    decision = decide(failed(A0, 12))
    assert (decision.action, decision.history.places) == ("restart", set())


@pytest.mark.parametrize("cause", ["error", "hang", "killed"])
def test_a_device_that_fails_twice_is_excluded_once_the_run_passes_that_step_elsewhere(cause):
    history = decide(failed(A0, 12, cause), failed(A0, 11, cause)).history
    assert history.places == {A0} and not proven(after_step(history, 12))
    assert proven(after_step(history, 13)) == {A0}


def test_the_same_error_is_recognised_whatever_time_and_process_it_names():
    texts = [f"RuntimeError: no\n[ERROR] 2026-01-0{n}-10:00:0{n} (PID:{n}11, Device:0) ERR00100" for n in (1, 2)]
    decision = decide(*(failed(A0, 5, text=text) for text in texts), spare=False)
    assert decision.action == "stop" and "same way" in decision.explanation
    codes = [failed(A0, 5, text=f"RuntimeError: error code is {code}") for code in (507014, 507015)]
    assert decide(*codes, spare=False).action == "restart"


def test_a_failure_that_follows_the_run_blames_no_place_and_ends_it():
    decision = decide(failed(A0, 12), failed(A0, 12), failed(B0, 12))
    assert (decision.action, decision.history.places) == ("stop", set()) and "not to blame" in decision.explanation


def test_a_failure_on_the_spare_of_the_same_node_puts_the_node_under_suspicion():
    history = decide(failed(A0, 12), failed(A0, 12), failed(A2, 12)).history
    assert history.places == {Place("a")}
    assert decide(failed(B0, 12), history=history).history.places == set()


def test_two_devices_of_one_node_point_to_the_node_and_two_nodes_to_the_code():
    assert decide(failed(A0, 12), failed(A1, 12)).history.places == {Place("a")}
    decision = decide(failed(A0, 12), failed(B0, 12))
    assert (decision.action, decision.history.places) == ("stop", set())


def test_two_pairs_that_hang_name_the_device_that_they_share():
    assert decide(failed({A0, A1}, 0, "hang"), failed({A1, B0}, 0, "hang")).history.places == {A1}


def test_a_device_that_fails_again_after_days_is_suspected_and_kills_from_outside_are_not():
    assert decide(failed(A0, 100), killed(B0, 500), failed(A0, 9000)).history.places == {A0}
    assert decide(*(killed(A0, step) for step in range(10, 100, 10))).history.places == set()


def test_a_bug_that_recurs_every_so_many_steps_is_never_proven_against_a_device():
    def leak(place, step):
        return failed(place, step, text="RuntimeError: too many open files", resumed_from=step - 10)

    history = after_step(decide(leak(A0, 10), leak(A0, 20)).history, 29)
    assert history.places == {A0} and not proven(history)
    assert decide(leak(B0, 30), leak(B0, 40), leak(B0, 50), history=history).history.places == set()


@pytest.mark.parametrize("step", [1, 2, 3, 50])
def test_a_failure_in_the_first_step_after_a_resume_is_only_a_suspicion(step):
    history = decide(*[failed(A0, step, text="RuntimeError: no")] * 2).history
    assert history.places == {A0} and not proven(after_step(history, step))


def test_a_mistake_in_the_second_step_of_every_attempt_ends_the_job():
    crawling = [failed(A0, step + 2, text="RuntimeError: backward twice", resumed_from=step) for step in range(6)]
    assert decide(*crawling, spare=False).action == "stop"
    lasting = [failed(A0, step + 9, text="RuntimeError: flaky", resumed_from=step) for step in range(0, 99, 8)]
    assert decide(*lasting, spare=False).action == "restart"


def test_a_failed_check_excludes_at_once_and_a_second_on_that_node_excludes_the_node():
    assert proven(decide(failed(A0, 0, "device")).history) == {A0}
    assert Place("a") in proven(decide(failed(A0, 0, "device"), failed(A1, 0, "device")).history)
    decision = decide(failed(A0, 0, "device"), spare=False)
    assert decision.action == "stop" and "no spare" in decision.explanation


@pytest.mark.parametrize("cause", ["peer", "lost"])
def test_the_effect_of_another_failure_blames_nothing(cause):
    assert decide(failed(A0, 5, cause), failed(A0, 5, cause)).history.places == set()


def test_the_default_budget_refills_with_progress_and_the_users_does_not():
    advancing = [killed(A0, step) for step in range(10, 400, 10)]
    assert decide(*advancing).action == decide(*advancing, limit=None).action == "restart"
    assert decide(*advancing[:3], limit=3).explanation == "restart 3 of 3"
    assert "max_failures=3" in decide(*advancing[:4], limit=3).explanation
    assert decide(*advancing, *[killed(A0, 390)] * 4, spare=False).action == "restart"
    assert decide(*advancing, *[killed(A0, 390)] * 5, spare=False).action == "stop"


def test_a_device_that_is_still_taken_is_waited_for_without_counting():
    ran = failed(A0, 9, "killed", resumed_from=0)
    busy = failed(A0, 0, "busy", devices_may_be_busy=True)
    full = failed(A0, 0, "memory", devices_may_be_busy=True, repeats=True)
    for taken in (busy, full):
        decision = decide(ran, *[taken] * 9, limit=1)
        assert (decision.action, len(decision.history.failed_attempts)) == ("wait", 1)
    assert decide(full).action == decide(ran, failed(A0, 0, "memory", repeats=True)).action == "stop"


def test_a_straggler_is_excluded_unless_its_rank_is_as_slow_on_the_next_device():
    assert after_straggler(History(), 3, A0, "slow", lambda places: False) == History()
    history = after_straggler(History(), 3, A0, "slow", bool)
    assert proven(history) == {A0} and not without_suspicions(history).places
    history = after_straggler(history, 3, B0, "slow", bool)
    assert history.places == after_straggler(history, 3, B0, "slow", bool).places == set()


CAUSES = st.sampled_from(["error", "hang", "killed", "device", "memory", "peer", "lost"])


@given(
    st.lists(st.tuples(st.sampled_from([A0, A1, A2, B0]), st.integers(0, 4), CAUSES), max_size=40), st.integers(0, 3)
)
def test_a_run_that_goes_on_keeps_enough_devices_and_one_without_progress_ends(failures, spares):
    def can_do_without(places):
        return sum(any(place.covers(device) for place in places) for device in (A0, A1, A2, B0)) <= spares

    history = History()
    restarts = 0
    for place, step, cause in failures:
        decision = after_failure(history, failed(place, step, cause, resumed_from=0), "auto", can_do_without)
        if decision.action == "stop":
            break
        history = decision.history
        restarts = restarts + 1
        assert can_do_without(history.places)
    assert restarts <= 5 * 4


def disagreed(*places):
    return replace(failed(set(places), 8, text="they differ", is_wrong_result=True), went_back_to=4)


def test_devices_that_disagree_are_set_aside_one_at_a_time_until_a_check_passes():
    assert not decide(disagreed(A0, A1)).history.places
    history = decide(disagreed(A0, A1), disagreed(A0, A1)).history
    assert history.places == {A0} and not proven(after_step(history, 10**6))
    assert proven(after_check(history)) == {A0}
    assert proven(after_check(decide(disagreed(A1, A2), history=history).history)) == {A1}


def test_devices_that_disagree_stop_the_job_where_none_can_be_blamed():
    decision = decide(disagreed(A0, A1), disagreed(A0, A1), disagreed(A1, A2), disagreed(A0, A2))
    assert decision.action == "stop" and not decision.history.places and "verify_every=null" in decision.explanation
    assert "no spare" in decide(disagreed(A0, A1), disagreed(A0, A1), spare=False).explanation
