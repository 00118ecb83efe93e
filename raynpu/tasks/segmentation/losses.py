"""Loss sums. Those that look at many pixels together do so within one image, so a batch can be cut anywhere."""

import math

import torch
from torch import Tensor

from raynpu.data.images.files.readers import IGNORED
from raynpu.models.segmenter.schema import LossConfig


def count_targets(labels: Tensor) -> dict[str, int]:
    labelled = (labels != IGNORED).flatten(1)
    return {"pixels": int(labelled.sum()), "images": int(labelled.any(1).sum())}


def loss_sums(logits: Tensor, labels: Tensor, config: LossConfig, class_weights: Tensor | None) -> dict[str, Tensor]:
    """Masks stand in for indexing throughout, since indexing would wait for the device."""
    labelled = (labels != IGNORED).flatten(1)
    targets = labels.long().clamp(min=0).flatten(1)
    log_probabilities = logits.float().log_softmax(1).flatten(2)
    surprise = -log_probabilities.gather(1, targets[:, None])[:, 0] * labelled
    weighted = surprise if class_weights is None else surprise * class_weights[targets]
    pixels = config.cross_entropy * weighted.sum()
    if config.focal:
        # The floor keeps the gradient finite for a gamma below 1.
        pixels = (
            pixels + config.focal * (weighted * (-(-surprise).expm1()).clamp(min=1e-12) ** config.focal_gamma).sum()
        )
    images = pixels.new_zeros(())
    if config.ohem:
        images = images + config.ohem * _hard_pixels(surprise, weighted, labelled, config).sum()
    if config.dice or config.lovasz:
        classes = torch.arange(logits.shape[1], device=logits.device)[:, None]
        truth = ((targets[:, None] == classes) & labelled[:, None]).float()
        probabilities = log_probabilities.exp() * labelled[:, None]
        present = truth.amax(2)
        for weight, per_class in ((config.dice, _dice), (config.lovasz, _lovasz)):
            if weight:
                images = (
                    images
                    + weight * ((per_class(probabilities, truth) * present).sum(1) / present.sum(1).clamp(min=1)).sum()
                )
    return {"pixels": pixels, "images": images}


def _hard_pixels(surprise: Tensor, weighted: Tensor, labelled: Tensor, config: LossConfig) -> Tensor:
    fewest = (labelled.sum(1, keepdim=True) * config.ohem_min_share).ceil().long().clamp(min=1)
    least_of_those = surprise.detach().sort(1, descending=True).values.gather(1, fewest - 1)
    limit = -math.log(config.ohem_threshold) if config.ohem_threshold else math.inf
    hard = ((surprise > limit) | (surprise >= least_of_those)) & labelled
    return (weighted * hard).sum(1) / hard.sum(1).clamp(min=1)


def _dice(probabilities: Tensor, truth: Tensor) -> Tensor:
    return 1 - 2 * (probabilities * truth).sum(2) / (probabilities + truth).sum(2).clamp(min=1e-7)


def _lovasz(probabilities: Tensor, truth: Tensor) -> Tensor:
    """Each error is weighted by how much IoU is lost when it joins the larger ones. Ignored pixels have no error."""
    errors = (truth - probabilities).abs()
    with torch.no_grad():
        order = errors.argsort(dim=2, descending=True, stable=True)
        total = truth.sum(2, keepdim=True)
        missed = truth.gather(2, order).cumsum(2)
        wrongly_taken = torch.arange(1, truth.shape[2] + 1, device=truth.device) - missed
        lost = 1 - (total - missed) / (total + wrongly_taken)
        weights = torch.empty_like(errors).scatter_(2, order, lost.diff(dim=2, prepend=torch.zeros_like(total)))
    return (errors * weights).sum(2)
