"""What a published model has beside the text model that trains: a vision tower, `mtp.*` tensors, a processor."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedModel

from raynpu.config.layers import Tree
from raynpu.data import hub
from raynpu.distributed.meta_init import LazyWeights
from raynpu.models.causal_lm import transformers_private
from raynpu.models.causal_lm.hf.config_files import CONFIG
from raynpu.models.causal_lm.hf.weight_files import WeightFiles, stated_config
from raynpu.models.causal_lm.hf.wrapper import TEXT_CONFIG, Wrapper, wrapper_of
from raynpu.models.causal_lm.transformers_private import RenamedKey

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
# A layer for multi-token prediction may have these of its own.
_TOKEN_TABLES = ("embed_tokens.weight", "shared_head.head.weight")
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")


@dataclass(frozen=True)
class Untrained:
    """What an export needs, beside the trained weights, to have its source's architecture."""

    # By their stored keys, each read when it is used.
    tensors: Mapping[str, Tensor]
    # Their sizes in bytes, as far as an export must know them to fill its files evenly.
    sizes: Mapping[str, int]
    # A wrapper's config.json and its processor's files. A plain language model has none.
    files: Mapping[str, bytes]
    # The keys under which a wrapper stores its text model.
    text_keys: list[str]

    @property
    def wrapper(self) -> Wrapper | None:
        return wrapper_of(json.loads(self.files[CONFIG])) if CONFIG in self.files else None

    def part_for_other_tokens(self, vocabulary: int) -> str | None:
        """Names a part that goes by a vocabulary of another size, or returns None."""
        wrapper = self.wrapper
        # Gemma 3n takes the ids from there on for images and sound.
        if wrapper and wrapper.text_config.vocab_size != vocabulary and b"vocab_offset" in self.files[CONFIG]:
            return f"the vocab_offset of {wrapper.family}"
        tables = (key for key in self.tensors if key.endswith(_TOKEN_TABLES))
        return next((key for key in tables if len(self.tensors[key]) != vocabulary), None)


def untrained_parts(source: str, meta_model: PreTrainedModel) -> Untrained | None:
    """Returns what the folder or Hub name has beside the weights of `meta_model`, or None if that is nothing."""
    stored = WeightFiles(source)
    wrapper = wrapper_of(stated_config(source))
    needed = meta_model.state_dict()
    renamed = text_model_keys(stored, wrapper, meta_model)
    # Reading the weights refuses such a source.
    if any(each.name not in needed and each.key.endswith(".weight") for each in renamed):
        return None
    trained = {each.key for each in renamed if each.name in needed}
    others = [key for key in stored.keys if key not in trained]
    # Older releases stored masks and tables, which no reader needs.
    if wrapper is None and not any(key.endswith(".weight") or "mtp" in key for key in others):
        return None
    folder = Path(hub.fetch(source, [CONFIG, *PROCESSOR_FILES] if wrapper else [CONFIG]))
    names = [name for name in (CONFIG, *PROCESSOR_FILES) if wrapper and (folder / name).is_file()]
    return Untrained(
        tensors=LazyWeights(others, stored.load),
        sizes={key: stored.header(key).size for key in others},
        files={name: (folder / name).read_bytes() for name in names},
        text_keys=sorted(trained) if wrapper else [],
    )


def text_model_keys(stored: WeightFiles, wrapper: Wrapper | None, meta_model: PreTrainedModel) -> list[RenamedKey]:
    """Returns the stored keys that are meant for the text model, with their names in it."""
    needed = meta_model.state_dict()
    stated = stated_config(stored.source)
    layers = _prediction_layers(stated.get(TEXT_CONFIG) or stated)

    def is_meant(name: str) -> bool:
        is_extra = _predicts_later_tokens(name, layers) or transformers_private.is_ignored_on_load(name, meta_model)
        return name in needed or not is_extra

    keys = stored.keys
    renamed = wrapper.text_keys(keys) if wrapper else transformers_private.rename_stored_keys(keys, meta_model)
    return [each for each in renamed if is_meant(each.name)]


def _prediction_layers(stated: Tree) -> range:
    """Returns the numbers of the layers for multi-token prediction, which DeepSeek-V3 and GLM store after the rest."""
    first = stated.get("num_hidden_layers") or 0
    return range(first, first + (stated.get("num_nextn_predict_layers") or 0))


def _predicts_later_tokens(name: str, layers: range) -> bool:
    layer = _LAYER.search(name)
    return any(part.startswith("mtp") for part in name.split(".")) or bool(layer and int(layer[1]) in layers)
