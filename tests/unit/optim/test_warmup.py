"""`schedule.warmup_ratio`."""

import pytest
from transformers import TrainingArguments

from raynpu import InputError
from raynpu.config.epochs import in_steps
from raynpu.config.loading import load_config
from raynpu.driver.defaults import with_derived_defaults
from raynpu.tasks import section_types


def warmup_of(*layers):
    return in_steps(with_derived_defaults(load_config(layers, section_types), 1000), 1000).schedule.warmup_steps


@pytest.mark.parametrize(("length", "steps"), [("steps=95", 95), ("epochs=2", 200)])
@pytest.mark.parametrize("ratio", [0, 0.03, 0.5])
def test_the_ratio_gives_the_steps_of_transformers_trainer(length, steps, ratio):
    expected = TrainingArguments.get_warmup_steps(type("Arguments", (), {"warmup_steps": ratio}), steps)
    # A tuning run would otherwise get a warm-up of its own.
    tuning = {"train": {"init_from": "base", "batch_size": 10}}
    assert warmup_of(tuning, f"train.{length}", f"schedule.warmup_ratio={ratio}") == expected


def test_a_later_length_replaces_an_earlier_one_and_two_at_once_are_refused():
    assert warmup_of({"schedule.warmup_steps": 7}, "schedule.warmup_ratio=0.1") == 100
    assert warmup_of({"schedule.warmup_ratio": 0.1}, "schedule.warmup_steps=7") == 7
    with pytest.raises(InputError, match="not both"):
        warmup_of({"schedule": {"warmup_steps": 7, "warmup_ratio": 0.1}})
