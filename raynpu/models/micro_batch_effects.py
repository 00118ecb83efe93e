"""Finds the parts of a model whose results depend on how a batch is split into micro-batches."""

import re
from collections.abc import Callable, Iterator

from torch import nn

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
# transformers and timm also keep rates as plain numbers. Those of a config's other heads do not count.
_RATE = re.compile(r"(?!summary_|classifier_).*(dropout|pdrop|layerdrop|drop_prob|drop_rate|drop_path|jitter).*")


def micro_batch_effects(model: nn.Module, keeps_statistics: Callable[[str], bool]) -> Iterator[str]:
    """Describes each BatchNorm and each source of noise among the modules that are in training mode.

    `keeps_statistics` says of a BatchNorm's name whether that layer has been made to ignore its batch.
    """
    for name, module in model.named_modules():
        if not module.training:
            continue
        if isinstance(module, _BATCH_NORMS) and not keeps_statistics(name):
            yield f"BatchNorm, as in {name}, takes its statistics from the micro-batch"
        rates = {"p": module.p} if isinstance(module, _DROPOUTS) else _rates_in(module)
        if name == "":
            rates |= {f"config.{key}": rate for key, rate in _rates_in(getattr(module, "config", None)).items()}
        for key, rate in rates.items():
            if rate > 0:
                yield f"dropout, as in {f'{name}.{key}'.lstrip('.')}={rate:g}, is drawn for each micro-batch"


def _rates_in(holder: object) -> dict[str, float]:
    attributes = getattr(holder, "__dict__", {})
    return {key: value for key, value in attributes.items() if isinstance(value, float) and _RATE.fullmatch(key)}
