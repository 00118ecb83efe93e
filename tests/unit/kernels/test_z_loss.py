"""The z-loss in every form of the chunked loss, against autograd on whole logits."""

import copy
from contextlib import nullcontext

import pytest
import torch

from raynpu.kernels import chunked_loss, plain
from raynpu.kernels.interface import Kernels
from raynpu.kernels.selection import cpu_kernels
from raynpu.models.causal_lm.fused.loss_head import loss_terms
from tests.support.lm.packed import loss_and_gradients, task_of
from tests.support.runs import TINY_LM, largest_difference, with_kernels

WEIGHT = 0.05
FORMS = {
    "whole": None,
    "cpu": cpu_kernels("fp32"),
    "fused": Kernels(cross_entropy=plain.cross_entropy),
    "for the compiler": Kernels(),
}
HEADS = {"llama": {}, "phi": {}, "gemma3_text": {"final_logit_softcapping": 0.5}, "cohere": {"logit_scale": 3.0}}


@pytest.mark.parametrize("factor", [1.0, 7.0], ids=["scaled alike", "reweighted"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("family", HEADS)
def test_both_terms_and_their_gradients(monkeypatch, family, form, factor):
    monkeypatch.setattr(chunked_loss, "_CPU_LOGITS", 1)
    task = task_of(TINY_LM, {"model": {"family": family, "config": HEADS[family]}})
    torch.manual_seed(0)
    model = task.build_model()
    tokens, targets = torch.randint(256, (2, 19, 16))
    targets[3, 5:] = -100
    reference = copy.deepcopy(model)
    logits = reference(tokens).logits[targets >= 0]
    counted = targets[targets >= 0]
    cross_entropy = torch.nn.functional.cross_entropy(logits, counted)
    z_loss = WEIGHT * logits.logsumexp(-1).square().mean()
    with with_kernels(task, model, FORMS[form]) if FORMS[form] else nullcontext():
        if form == "for the compiler" and model.lm_head.row_loss is chunked_loss.plain_row_loss:
            model.lm_head.row_loss = chunked_loss.fusable_row_loss
        sums = loss_terms(model, tokens, targets, WEIGHT, scaled_alike=factor == 1)
    means = {term: total / len(counted) for term, total in sums.items()}
    assert (
        largest_difference(
            {term: mean.detach() for term, mean in means.items()},
            {"tokens": cross_entropy.detach(), "z_loss": z_loss.detach()},
        )
        < 1e-5
    )
    ours = loss_and_gradients(model, means["tokens"] + factor * means["z_loss"])
    assert largest_difference(ours, loss_and_gradients(reference, cross_entropy + factor * z_loss)) < 1e-5


def test_a_small_z_loss_still_lowers_the_logits_in_bf16():
    """The cross-entropy's gradient sums to zero over a row's logits, so that sum is the z-loss's alone."""
    task = task_of(TINY_LM, "model.family=phi")
    model = task.build_model()
    torch.manual_seed(0)
    tokens, targets = torch.randint(256, (2, 256, 16))
    with with_kernels(task, model, Kernels()), torch.autocast("cpu", torch.bfloat16):
        expected = 2 * 1e-4 * model(tokens).logits.float().logsumexp(-1).sum().item()
        sums = loss_terms(model, tokens, targets, 1e-4, scaled_alike=True)
    sum(sums.values()).backward()
    assert model.lm_head.bias.grad.sum().item() == pytest.approx(expected, rel=0.2)
