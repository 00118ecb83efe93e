"""The segmentation losses, as sums.

OHEM, Dice and Lovász are computed within each image, so the result does not depend on how a batch is split.
"""

import math

import torch
from torch import Tensor

from raynpu.data.images.files.readers import IGNORED
from raynpu.models.segmenter.schema import LossConfig


def count_targets(labels: Tensor) -> dict[str, int]:
    labelled = (labels != IGNORED).flatten(1)
    return {"pixels": int(labelled.sum()), "images": int(labelled.any(1).sum())}


def loss_sums(logits: Tensor, labels: Tensor, config: LossConfig, class_weights: Tensor | None) -> dict[str, Tensor]:
    """Returns the term `pixels` (cross-entropy and focal loss) and the term `images` (OHEM, Dice and Lovász)."""
    # Masks stand in for boolean indexing throughout, since indexing would synchronize with the device.
    labelled = (labels != IGNORED).flatten(1)
    targets = labels.long().clamp(min=0).flatten(1)
    log_probabilities = logits.float().log_softmax(1).flatten(2)
    pixel_nll = -log_probabilities.gather(1, targets[:, None])[:, 0] * labelled
    weighted = pixel_nll if class_weights is None else pixel_nll * class_weights[targets]
    pixels = config.cross_entropy * weighted.sum()
    if config.focal:
        # The floor keeps the gradient finite for a gamma below 1.
        pixels = (
            pixels + config.focal * (weighted * (-(-pixel_nll).expm1()).clamp(min=1e-12) ** config.focal_gamma).sum()
        )
    images = pixels.new_zeros(())
    if config.ohem:
        images = images + config.ohem * _ohem(pixel_nll, weighted, labelled, config).sum()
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


def _ohem(pixel_nll: Tensor, weighted: Tensor, labelled: Tensor, config: LossConfig) -> Tensor:
    """Returns each image's mean loss over its hard pixels, of which at least `ohem_min_share` are kept."""
    min_kept = (labelled.sum(1, keepdim=True) * config.ohem_min_share).ceil().long().clamp(min=1)
    cutoff = pixel_nll.detach().sort(1, descending=True).values.gather(1, min_kept - 1)
    limit = -math.log(config.ohem_threshold) if config.ohem_threshold else math.inf
    hard = ((pixel_nll > limit) | (pixel_nll >= cutoff)) & labelled
    return (weighted * hard).sum(1) / hard.sum(1).clamp(min=1)


def _dice(probabilities: Tensor, truth: Tensor) -> Tensor:
    return 1 - 2 * (probabilities * truth).sum(2) / (probabilities + truth).sum(2).clamp(min=1e-7)


def _lovasz(probabilities: Tensor, truth: Tensor) -> Tensor:
    """Returns the Lovász loss of each image and class.

    Each error is weighted by the IoU that is lost when it joins the larger errors. Ignored pixels have no error.
    """
    errors = (truth - probabilities).abs()
    with torch.no_grad():
        order = errors.argsort(dim=2, descending=True, stable=True)
        total = truth.sum(2, keepdim=True)
        false_negatives = truth.gather(2, order).cumsum(2)
        false_positives = torch.arange(1, truth.shape[2] + 1, device=truth.device) - false_negatives
        iou_loss = 1 - (total - false_negatives) / (total + false_positives)
        weights = torch.empty_like(errors).scatter_(2, order, iou_loss.diff(dim=2, prepend=torch.zeros_like(total)))
    return (errors * weights).sum(2)
