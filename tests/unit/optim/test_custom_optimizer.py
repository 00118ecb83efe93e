"""An optimizer that is named by its import path, against a plain loop with the same class."""

import pkgutil

import pytest
import torch

from raynpu import InputError
from raynpu.data.order import derive_seed, sample_at
from raynpu.driver.plan import make_plan
from tests import toy
from tests.support.runs import ENGINES, TOY, largest_difference
from tests.unit.callbacks.test_callbacks import CONSTANT, thawed_by_plain_torch, using


def named(name, **settings):
    return {"optimizer": {"name": name, **settings}}


def by_plain_torch(config, steps=10):
    task = make_plan(config).task
    options = config.optimizer
    size = config.train.batch_size
    torch.manual_seed(derive_seed("weights", config.run.seed))
    model = task.build_model()
    samples = task.dataset("train")
    groups = [{"params": [parameter]} for parameter in model.parameters() if parameter.requires_grad]
    for group in groups if options.weight_decay else ():
        group["weight_decay"] = options.weight_decay if group["params"][0].ndim > 1 else 0.0
    optimizer = pkgutil.resolve_name(options.name)(groups, lr=options.lr, **options.arguments)
    for step in range(steps):
        batch = task.collate([samples[sample_at(step * size + slot, len(samples), 0)] for slot in range(size)])
        (toy.summed_loss(model, batch) / task.count_targets(batch)["symbols"]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return dict(model.named_parameters()) | {"gain": model.gain}


@pytest.mark.parametrize(
    "optimizer",
    [
        named("tests.support.own:Anchored", arguments={"pull": 2}),
        pytest.param(named("torch.optim:NAdam", weight_decay=0.1), marks=pytest.mark.thorough),
        pytest.param(named("torch.optim:Adagrad", arguments={"weight_decay": 0.1}), marks=pytest.mark.thorough),
    ],
    ids=lambda layer: layer["optimizer"]["name"],
)
def test_an_elementwise_optimizer_goes_from_engine_to_engine(train, optimizer):
    options = [TOY, CONSTANT, optimizer, "train.micro_batch_size=2"]
    for index, engine in enumerate(["zero3", "fsdp", "zero1", "ddp", "zero2"], 1):
        run = train(*options, ENGINES[engine], f"train.steps={2 * index}", workers=2 + index % 2)
    assert len(run.events("resumed")) == 4
    assert largest_difference(run.weights(), by_plain_torch(train.config(*options))) < 1e-5


@pytest.mark.parametrize("engine", ["fsdp", "zero2"])
def test_one_that_assigns_data_still_moves_the_shards_and_their_average(train, engine):
    options = [TOY, CONSTANT, named("tests.support.own:RebindsData"), "train.ema_decay=0.01"]
    run = train(*options, ENGINES[engine], workers=2)
    expected = by_plain_torch(train.config(*options))
    assert largest_difference(run.weights(), expected) < 1e-5
    assert largest_difference(run.tensors(prefix="ema/"), expected) < 1e-3


def test_factored_state_resumes_under_ddp_from_storage_and_from_memory(train, tmp_path):
    options = [TOY, CONSTANT, named("torch.optim:Adafactor"), "recovery.snapshot_every=1"]
    train(*options, "train.steps=3", workers=3)
    fault = {"data.faults": [{"kind": "kill", "at": 4, "rank": 1, "once": str(tmp_path / "struck")}]}
    run = train(*options, fault, workers=2)
    assert [event["source"] for event in run.events("resumed")] == ["storage", "memory"]
    assert largest_difference(run.weights(), by_plain_torch(train.config(*options))) < 1e-5


@pytest.mark.parametrize("engine", ["ddp", pytest.param("zero3", marks=pytest.mark.thorough)])
def test_it_follows_a_callback_that_unfreezes(train, engine):
    options = [TOY, CONSTANT, ENGINES[engine], using("Thaw")]
    adamw = named("torch.optim:AdamW", weight_decay=0.1, arguments={"betas": [0.9, 0.95]})
    for steps in (3, 7, 10):
        run = train(*options, adamw, f"train.steps={steps}", workers=2)
    expected = thawed_by_plain_torch(make_plan(train.config(*options, name="plain")).task, 10)
    assert largest_difference(run.weights(), expected) < 1e-5


@pytest.mark.parametrize(
    ("layers", "said"),
    [
        *(
            ([named(name), ENGINES[engine]], f"{name} is not elementwise.* engine.name=ddp")
            for name in ("torch.optim:Adafactor", "tests.support.own:TrustRatio")
            for engine in ("zero1", "zero3", "fsdp")
        ),
        ([named("tests.support.own:CountsOutsideItsState")], "would not resume with the same result"),
        ([named("tests.support.own:KeepsAnObject")], "keeps history as a set"),
        ([named("torch.optim:LBFGS")], "torch.optim:LBFGS fails"),
        ([named("torch.optim:Lion")], "no subclass of torch.optim.Optimizer named Lion"),
        ([named("torch.nn:Linear")], "no subclass of torch.optim.Optimizer named Linear"),
        ([named("no_such_module:Lion")], "optimizer.name=no_such_module:Lion cannot be imported"),
        ([named("tests.support.own:Anchored", arguments={"pul": 1})], "unexpected keyword argument 'pul'"),
        ([named("tests.support.own:Anchored", weight_decay=0.1)], "takes no weight_decay"),
        ([named("tests.support.own:Anchored", arguments={"lr": 1})], "set optimizer.lr"),
        ([named("torch.optim:Adam", betas=[0.9, 0.9])], "optimizer.betas does not apply"),
        ([named("adamw", arguments={"amsgrad": True})], "optimizer.arguments does not apply"),
        ([named("lion")], "'lion' is not one of .*package.module:Class"),
    ],
)
def test_a_bad_optimizer_is_refused_before_anything_starts(train, layers, said):
    with pytest.raises(InputError, match=said):
        train(TOY, *layers, workers=2)
    assert not train.storage.exists()


def test_the_plan_counts_its_state(train):
    def state_mb(layer):
        return make_plan(train.config(TOY, layer)).summary()["memory_mb"]["optimizer"]

    assert (
        state_mb(named("torch.optim:Adamax")) == state_mb(named("adamw")) == 2 * state_mb(named("torch.optim:Adagrad"))
    )
