"""Muon beside torch's own, and across engines and worker counts."""

import math
import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from raynpu import RunFailed
from raynpu.accelerators.cpu import Cpu
from raynpu.config.engine import EngineConfig
from raynpu.config.optimization import MuonConfig
from raynpu.distributed.rank_info import RankInfo
from raynpu.distributed.tensor_shard import TensorShard
from raynpu.distributed.world import World
from raynpu.optim import matrix_exchange
from raynpu.optim.base import Role
from raynpu.optim.matrix_exchange import MAX_EXCHANGE_ELEMENTS, MatrixPlacement, plan_exchanges, schedule
from raynpu.optim.muon import Muon, orthogonalized
from raynpu.optim.optimizers import BuiltInOptimizer
from tests.support.runs import ENGINES, TINY_LM, TOY, largest_difference
from tests.unit.driver.test_resume import stopped_at
from tests.unit.engines.test_engines import plain_loop

thorough = pytest.mark.thorough


def test_an_update_has_the_gradients_directions_at_about_unit_length():
    batch = torch.randn(3, 8, 20, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(batch, full_matrices=False)
    inner = left.mT @ orthogonalized(batch, 5) @ right.mT
    lengths = inner.diagonal(dim1=1, dim2=2)
    assert (inner - lengths.diag_embed()).abs().max() < 1e-4 and 0.65 < lengths.min() < lengths.max() < 1.2


def test_in_bf16_it_follows_torchs_muon():
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in ((8, 20), (20, 8), (8, 8))]
    ours, theirs = ([torch.nn.Parameter(matrix.clone()) for matrix in start] for _ in range(2))
    muon = Muon([{"params": ours, "weight_decay": 0.1}], MuonConfig(name="muon", lr=0.05), torch.bfloat16, None)
    muon.state.update({matrix: {"momentum_buffer": torch.zeros_like(matrix)} for matrix in ours})
    reference = torch.optim.Muon(theirs, lr=0.05, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(5):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        muon.step()
        reference.step()
    for one, other, first in zip(ours, theirs, start, strict=True):
        assert (one - other).norm() < 0.03 * (other - first).norm()


def by_singular_values(update):
    matrix = update.flatten(1).double()
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return 0.2 * max(matrix.shape) ** 0.5 * (left * values @ right).float().view(update.shape)


class PlainMuon(torch.optim.AdamW):
    """The toy's one hidden matrix by the paper's formulas, and AdamW for the rest."""

    def __init__(self, parameters):
        (self.matrix,) = [p for p in parameters if p.shape == (7, 5)]
        self.momentum = 0
        super().__init__([p for p in parameters if p is not self.matrix], 0.005, (0.9, 0.95), weight_decay=0)

    @torch.no_grad()
    def step(self):
        super().step()
        self.momentum = 0.95 * self.momentum + self.matrix.grad
        self.matrix -= 0.01 * by_singular_values(self.matrix.grad + 0.95 * self.momentum)
        self.matrix.grad = None


@pytest.mark.parametrize(("engine", "workers"), [("ddp", 1), ("fsdp", 1), *((engine, 3) for engine in ENGINES)])
def test_training_follows_the_formulas(train, engine, workers):
    options = {"optimizer": {"name": "muon", "lr": 0.01, "weight_decay": 0, "adamw_lr_factor": 0.5}}
    run = train(TOY, ENGINES[engine], options, {"schedule.name": "constant", "train.grad_clip": None}, workers=workers)
    assert largest_difference(run.weights(), plain_loop(PlainMuon)[0]) < 1e-5


@pytest.mark.thorough
def test_a_checkpoint_resumes_on_any_worker_count(train):
    options = [TINY_LM, {"model.family": "llama", "optimizer.name": "muon", "train.steps": 10, "checkpoint.every": 5}]
    whole = train(*options, name="whole", workers=2)
    matrices = whole.tensors(prefix="optimizer/momentum_buffer/")
    assert len(matrices) == 14 and all(name.endswith("_proj.weight") for name in matrices)
    for workers in (1, 2, 3):
        stopped_at(5, whole, train, f"on{workers}")
        run = train(*options, name=f"on{workers}", workers=workers)
        assert largest_difference(run.tensors(), whole.tensors()) <= (0 if workers == 2 else 1e-5)


def fsdp(**options):
    return {"engine": {"name": "fsdp", **options}}


def zero(stage, **options):
    return {"engine": {"name": "deepspeed", "zero_stage": stage, **options}}


LLAMA = [
    TINY_LM,
    {"model": {"family": "llama", "config": {"num_attention_heads": 4, "intermediate_size": 44, "vocab_size": 259}}},
    # A larger epsilon keeps AdamW from blowing up the rounding in gradients that are truly zero.
    {"optimizer": {"name": "muon", "lr": 0.003, "eps": 1e-5}, "eval.enabled": False, "checkpoint.every": 3},
    {"train": {"steps": 6, "batch_size": 8, "micro_batch_size": 2, "grad_clip": 0.1, "ema_decay": 0.5}},
]


@pytest.fixture(scope="module")
def under_ddp(module_train):
    return module_train(*LLAMA, name="ddp")


@pytest.mark.parametrize(
    ("engine", "workers"),
    [
        (fsdp(tensor_parallel=2), 4),
        pytest.param(fsdp(shard_over=2, tensor_parallel=2), 4, marks=thorough),
        pytest.param(zero(2, offload_optimizer=True), 3, marks=thorough),
        pytest.param(zero(3, offload_optimizer=True, offload_parameters=True), 2, marks=thorough),
    ],
    ids=str,
)
def test_a_sharded_language_model_gets_ddps_weights_and_state(train, under_ddp, engine, workers):
    assert largest_difference(train(*LLAMA, engine, workers=workers).tensors(), under_ddp.tensors()) < 1e-5


@thorough
def test_a_checkpoint_passes_through_every_engine(train, under_ddp, tmp_path):
    # ZeRO-3 then updates the matrices a few at a time, as it does a large model's.
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 3, "sub_group_size": 1500}}')
    in_parts = {"engine.deepspeed_config": str(tmp_path / "ds.json"), "engine.precision": "fp32"}
    layers = [*LLAMA, "schedule.decay_steps=6"]
    turns = [(fsdp(tensor_parallel=2), 2), (in_parts, 3), (zero(1), 2), (fsdp(), 3), (ENGINES["ddp"], 2)]
    for steps, (engine, workers) in enumerate(turns, 2):
        run = train(*layers, engine, {"train.steps": steps}, workers=workers)
    assert largest_difference(run.tensors(), under_ddp.tensors()) < 1e-5


@pytest.mark.parametrize("engine", ["fsdp", pytest.param("zero2", marks=thorough)])
def test_matrices_may_begin_to_train_during_a_run(train, engine):
    options = [TOY, {"optimizer.name": "muon", "callbacks": [{"name": "tests.support.own:Thaw"}]}]
    run = train(*options, ENGINES[engine], workers=2)
    assert run.tensors(prefix="optimizer/momentum_buffer/").keys() == {"hidden.weight", "frozen.weight"}
    assert largest_difference(run.tensors(), train(*options, name="ddp").tensors()) < 1e-5


# Each matrix's shape, and the axis that tensor parallelism divides. Some have fewer rows than there are shards.
BLOCK = {"up": ((10, 4), 0), "down": ((5, 12), 1), "out": ((4, 10), 1), "gate": ((3, 7), None), "row": ((1, 6), None)}
BLOCK |= {"kernel": ((6, 2, 3, 3), None)}
RANKS = 8
FEW_ELEMENTS = 110
# Stages, replicas and the degree of tensor parallelism.
LAYOUTS = [(1, 1, 1), (2, 1, 2), (2, 2, 1), (2, 2, 2), (4, 1, 1), (1, 2, 2), (2, 4, 1)]


def drawn(name, step):
    generator = torch.Generator().manual_seed(100 * sum(name.encode()) + step)
    return torch.randn(BLOCK[name.split(".")[1]][0], generator=generator)


def cut(name, whole, rank, stages, replicas, degree):
    """Tensor parallelism's part of it, and of that part FSDP's rows."""
    axis = BLOCK[name.split(".")[1]][1]
    shards = RANKS // stages // replicas // degree
    replica = rank // degree // shards % replicas
    shard = rank // degree % shards
    part = rank % degree
    divided = whole if axis is None else whole.chunk(degree, axis)[part]
    rows = math.ceil(len(divided) / shards)
    start = divided[: shard * rows].numel() + (0 if axis is None else part * divided.numel())
    copy = (replica * degree + part, replicas * degree) if axis is None else (replica, replicas)
    data = divided[shard * rows : (shard + 1) * rows].clone(memory_format=torch.contiguous_format)
    return TensorShard(name, whole.shape, data, start, "spare" if copy[0] else "sharded", degree if axis else 1, copy)


def step_a_stage(world, layout):
    """Stage 1 trains nothing in its first step, and stage 2 has no matrix."""
    stage = world.rank // (RANKS // layout[0])
    names = [] if stage == 2 else [f"{stage}{layer}.{kind}" for layer in range(3) for kind in BLOCK]
    shards = {name: cut(name, drawn(name, 0), world.rank, *layout) for name in names}
    masters = {name: torch.nn.Parameter(shard.data) for name, shard in shards.items()}
    config = MuonConfig(name="muon", lr=0.1)
    roles = dict.fromkeys(names, Role(1.0, True))
    optimizer = BuiltInOptimizer(config, {}, {}, roles, world, "fp32", EngineConfig(name="fsdp"))
    expected = {name: drawn(name, 0) for name in names}
    momenta = dict.fromkeys(names, 0)
    calls = []
    for step in (1, 2, 3):
        trainable = {} if (stage, step) == (1, 1) else masters
        optimizer.set_trainable(trainable, dict.fromkeys(trainable, 0))
        optimizer.use_shards(shards)
        optimizer.set_rate(0.1)
        for name, master in trainable.items():
            gradient = drawn(name, step)
            master.grad = cut(name, 4 * gradient, world.rank, *layout).data
            momenta[name] = 0.95 * momenta[name] + gradient
            expected[name] = 0.99 * expected[name] - 0.1 * by_singular_values(gradient + 0.95 * momenta[name])
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as all_to_all:
            optimizer.clipped_step(torch.ones(()), 4.0, None)
        calls += all_to_all.call_args_list
    errors = [(cut(name, expected[name], world.rank, *layout).data - shards[name].data).flatten() for name in names]
    return {
        "error": torch.cat([torch.zeros(1), *errors]).abs().max().item(),
        "peers": {rank for call in calls for rank in dist.get_process_group_ranks(call.kwargs["group"])},
        # Every other exchange goes to the owners.
        "received": max((call.args[0].numel() for call in calls[::2]), default=0),
    }


def step_every_layout(rank, store):
    torch.set_num_threads(1)
    matrix_exchange.MAX_EXCHANGE_ELEMENTS = FEW_ELEMENTS
    info = RankInfo(rank, RANKS, rank, RANKS, "node", 0, "127.0.0.1", "cpu", 1)
    world = World(info, Cpu(0, None), dist.FileStore(store, RANKS), 60, EngineConfig())
    found = {layout: step_a_stage(world, layout) for layout in LAYOUTS}
    world.close(wait=True)
    return found


@pytest.mark.slow
@thorough
def test_stages_replicas_and_copies_exchange_a_little_at_a_time_among_themselves(tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])
    with ProcessPoolExecutor(RANKS, context) as pool:
        ranks = list(pool.map(step_every_layout, range(RANKS), [str(tmp_path / "store")] * RANKS))
    for rank, layouts in enumerate(ranks):
        for (stages, replicas, degree), found in layouts.items():
            span = RANKS // stages // replicas
            has_matrices = rank // (RANKS // stages) != 2
            sharing = {other for other in range(RANKS) if other // span == rank // span}
            assert found["error"] < 1e-5
            assert found["peers"] == (sharing if span > 1 and has_matrices else set())
            # The kernel has 108 elements, and each of its copies is sent.
            assert found["received"] <= max(FEW_ELEMENTS, 108 * degree)


@pytest.mark.parametrize("ranks", [8, 64, 1024])
def test_a_large_models_matrices_are_spread_evenly(ranks):
    layer = [(8192, 8192)] * 2 + [(1024, 8192)] * 2 + [(28672, 8192)] * 2 + [(8192, 28672)]
    holdings = {str(index): MatrixPlacement(shape, math.prod(shape), None) for index, shape in enumerate(80 * layer)}
    turns = schedule(holdings, ranks)
    assert sorted(name for turn in turns for name in turn) == sorted(holdings)
    assert len(turns) <= math.ceil(len(holdings) / ranks) + 2
    elements = Counter()
    for turn in turns:
        for owner in set(turn.values()):
            sizes = [holdings[name].elements for name in turn if turn[name] == owner]
            assert len(sizes) == 1 or sum(sizes) <= MAX_EXCHANGE_ELEMENTS
            elements[owner] += sum(sizes)
    assert max(elements.values()) <= elements.total() / ranks + 28672 * 8192


def test_a_matrix_that_one_rank_holds_stays_there_and_counts_as_its_work():
    holdings = {
        name: MatrixPlacement((4, 4), 16, rank) for name, rank in {"a": None, "b": 0, "c": 0, "d": None}.items()
    }
    assert schedule(holdings, 2) == [{"a": 1, "b": 0, "c": 0, "d": 1}]


@pytest.mark.parametrize("start", [0, 4])
def test_shards_that_leave_out_part_of_a_matrix_are_refused(start):
    with pytest.raises(RunFailed, match="needs up whole"):
        plan_exchanges([{"up": TensorShard("model/up", (3, 4), torch.zeros(8), start)}], None, torch.device("cpu"))
