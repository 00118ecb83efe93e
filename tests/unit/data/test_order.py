"""The sample order, the batch layout and the schedules."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from raynpu.config.epochs import in_steps
from raynpu.config.loading import load_config
from raynpu.data.batch_layout import BatchLayout
from raynpu.data.order import derive_seed, sample_at
from raynpu.optim.schedules import rate_factor


@given(st.integers(1, 700), st.integers(0, 2**63 - 1), st.integers(0, 10**6))
def test_each_epoch_is_a_permutation(samples, seed, epoch):
    assert sorted(sample_at(epoch * samples + index, samples, seed) for index in range(samples)) == list(range(samples))


def test_the_order_is_pinned():
    """Stored runs resume by these values."""
    assert [sample_at(position, 10, 0) for position in range(12)] == [3, 8, 9, 7, 6, 4, 5, 0, 2, 1, 5, 7]
    assert [sample_at(position, 10**11, 7) for position in (0, 1, 10**12)] == [15652513037, 13775561775, 2442249332]
    assert derive_seed("step", 0, 1, 0) == 8645374355935055329


def test_the_order_is_well_mixed_and_new_in_each_epoch_and_seed():
    first, second, reseeded = (
        np.array([sample_at(start + index, 5000, seed) for index in range(5000)])
        for start, seed in ((0, 0), (5000, 0), (0, 1))
    )
    for one, other in ((first, np.arange(5000)), (first, second), (first, reseeded), (first[1:], first[:-1])):
        assert abs(np.corrcoef(one, other)[0, 1]) < 0.05


@given(st.integers(1, 200), st.integers(1, 40), st.none() | st.integers(1, 20))
def test_the_ranks_take_each_slot_once_in_equally_many_micro_batches(batch, workers, limit):
    layout = BatchLayout(batch, workers, limit)
    shares = [layout.slots(rank) for rank in range(workers)]
    assert [slot for share in shares for slots in share for slot in slots] == list(range(batch))
    assert {len(share) for share in shares} == {layout.micro_batches}
    assert max(len(slots) for share in shares for slots in share) == layout.micro_batch_size <= (limit or batch)


def factors(schedule, steps=50):
    return [rate_factor(load_config([{"schedule": schedule}]).schedule, step, steps) for step in range(1, steps + 1)]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"name": "linear"}, {"name": "linear"}),
        ({"name": "constant"}, {"name": "constant_with_warmup"}),
        (
            {"name": "cosine", "min_lr_ratio": 0.1},
            {"name": "cosine_with_min_lr", "scheduler_specific_kwargs": {"min_lr_rate": 0.1}},
        ),
        (
            {"name": "wsd", "decay_steps": 12},
            {
                "name": "warmup_stable_decay",
                "scheduler_specific_kwargs": {"num_decay_steps": 12, "decay_type": "linear"},
            },
        ),
    ],
)
def test_after_warm_up_a_schedule_equals_that_of_transformers(ours, theirs):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    (curve,) = transformers.get_scheduler(
        optimizer=optimizer, num_warmup_steps=5, num_training_steps=50, **theirs
    ).lr_lambdas
    assert factors({"warmup_steps": 5, **ours}) == pytest.approx([0.2, 0.4, 0.6, 0.8, 1, *map(curve, range(5, 50))])


def test_decay_can_end_before_the_run():
    rates = factors({"name": "cosine", "decay_steps": 20, "min_lr_ratio": 0.1})
    assert rates[10] == pytest.approx(0.55) and rates[19] > 0.1 and rates[20:] == pytest.approx([0.1] * 30)


def test_poly_and_step_schedules_equal_torchs():
    for ours, make in (
        ({"name": "poly", "power": 0.9}, lambda optimizer: torch.optim.lr_scheduler.PolynomialLR(optimizer, 50, 0.9)),
        (
            {"name": "step", "milestones": [10, 30]},
            lambda optimizer: torch.optim.lr_scheduler.MultiStepLR(optimizer, [10, 30]),
        ),
    ):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
        rates = []
        scheduler = make(optimizer)
        for _ in range(50):
            rates += scheduler.get_last_lr()
            optimizer.step()
            scheduler.step()
        assert factors(ours) == pytest.approx(rates)


def test_epochs_become_steps():
    given = {"train": {"epochs": 2.5, "batch_size": 4}, "eval.every_epochs": 1, "checkpoint.every_epochs": 0.1}
    schedule = {"schedule": {"name": "step", "warmup_epochs": 0.5, "milestone_epochs": [2]}}
    config = in_steps(load_config([given, schedule]), samples=120)
    assert (config.train.steps, config.eval.every, config.checkpoint.every) == (75, 30, 3)
    assert (config.schedule.warmup_steps, config.schedule.milestones) == (15, (60,))
