"""Muon beside torch's own, and across worker counts."""

import pytest
import torch

from raynpu import InputError
from raynpu.config.optimization import MuonConfig
from raynpu.optim.muon import Muon, orthogonalized
from tests.runs import ENGINES, TINY_LM, TOY, largest_difference
from tests.test_engines import plain_loop
from tests.test_resume import stopped_at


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
        update = self.matrix.grad + 0.95 * self.momentum
        left, values, right = torch.linalg.svd((update / update.norm()).double(), full_matrices=False)
        for _ in range(5):
            values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
        self.matrix -= 0.01 * 0.2 * 7**0.5 * (left * values @ right).float()
        self.matrix.grad = None


@pytest.mark.parametrize("workers", [1, 3])
def test_training_follows_the_formulas(train, workers):
    options = {"optimizer": {"name": "muon", "lr": 0.01, "weight_decay": 0, "adamw_lr_factor": 0.5}}
    run = train(TOY, options, {"schedule.name": "constant", "train.grad_clip": None}, workers=workers)
    assert largest_difference(run.weights(), plain_loop(PlainMuon)[0]) < 1e-5


def test_a_checkpoint_resumes_on_any_worker_count(train):
    options = [TINY_LM, {"model.family": "llama", "optimizer.name": "muon", "train.steps": 10, "checkpoint.every": 5}]
    whole = train(*options, name="whole", workers=2)
    matrices = whole.tensors(prefix="optimizer/momentum_buffer/")
    assert len(matrices) == 14 and all(name.endswith("_proj.weight") for name in matrices)
    for workers in (1, 2, 3):
        stopped_at(5, whole, train, f"on{workers}")
        run = train(*options, name=f"on{workers}", workers=workers)
        assert largest_difference(run.tensors(), whole.tensors()) <= (0 if workers == 2 else 1e-5)


@pytest.mark.parametrize("engine", ["zero1", "fsdp"])
def test_an_engine_that_cuts_matrices_refuses_it(train, engine):
    with pytest.raises(InputError, match="muon needs whole matrices"):
        train(TOY, ENGINES[engine], "optimizer.name=muon")
