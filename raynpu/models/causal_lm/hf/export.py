"""Writes a folder that transformers loads, holding one file's worth of weights at a time."""

import copy
import json
import logging
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor
from transformers import PreTrainedModel

from raynpu.config.text import read_json_object
from raynpu.data.text.chat.template import ChatTemplate
from raynpu.data.text.tokenizing.tokenizer import Tokenizer, family_in
from raynpu.data.text.tokenizing.tokenizer_files import save_tokenizer
from raynpu.distributed.meta_init import RowWeights
from raynpu.models.causal_lm.hf.config_files import CONFIG, add_older_names, wrap_config
from raynpu.models.causal_lm.hf.stored_keys import StoredKeys, stacks_to_store, stored_keys, stored_together
from raynpu.models.causal_lm.hf.untrained import Untrained
from raynpu.models.causal_lm.transformers_private import names_kept_in_fp32, to_stored_form
from raynpu.models.export_dtype import cast_for_export

FILE_BYTES = 1 << 28
# Before the model type of a changed model, which AutoModel would otherwise load as the stock one without a word.
_CHANGED = "raynpu_changed_"


class _Piece(NamedTuple):
    """A unit that is never split across files: tensors that are stored as one, or one expert of a stack."""

    names: tuple[str, ...]
    expert: int | None


class _StoredForm:
    """The keys and layouts on disk, which are not always those in memory."""

    def __init__(self, meta_model: PreTrainedModel, is_changed: bool, untrained: Untrained | None) -> None:
        self._model = meta_model
        self._is_changed = is_changed
        self._wrapper = untrained.wrapper if untrained else None
        if untrained and self._wrapper:
            # A wrapper keeps its source's own keys, which servers read, wherever transformers would write others.
            self._keys = stored_keys(self._wrapper.text_keys(untrained.text_keys), meta_model) or StoredKeys()
        else:
            self._keys = StoredKeys(stacks={} if is_changed else stacks_to_store(meta_model))
        self.stacks = self._keys.stacks

    def groups(self, names: Collection[str]) -> list[tuple[str, ...]]:
        """Groups the names of the tensors that are stored as one."""
        return [(name,) for name in names] if self._is_changed else stored_together(names, self._model)

    def convert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._is_changed:
            return tensors
        if self._wrapper is None:
            # Where a tied weight's first name is the head's, transformers 4 would not find the embeddings.
            first_names = dict(self._model.named_parameters())
            tied_to = {name: to for name, to in self._model.all_tied_weights_keys.items() if to not in first_names}
            return to_stored_form(self._model, {tied_to.get(name, name): tensor for name, tensor in tensors.items()})
        known = self._keys.whole
        stored = self._wrapper.to_stored_form({name: tensor for name, tensor in tensors.items() if name not in known})
        for name in tensors.keys() & known.keys():
            first, *others = known[name]
            stored |= {first: tensors[name]} | {key: tensors[name].clone() for key in others}
        return stored


def save(
    meta_model: PreTrainedModel,
    weights: Mapping[str, Tensor],
    folder: Path,
    dtype: torch.dtype,
    is_changed: bool,
    untrained: Untrained | None = None,
) -> None:
    """Writes the safetensors files and the configs. A model that the user has changed keeps its in-memory names.

    With `untrained`, the folder gets those tensors as they are, and a wrapper's config and processor.
    """
    _save_weights(meta_model, weights, folder, dtype, _StoredForm(meta_model, is_changed, untrained), untrained)
    _save_configs(meta_model, folder, dtype, is_changed)
    if untrained and (part := untrained.part_for_other_tokens(getattr(meta_model.config, "vocab_size", 0))):
        logging.getLogger("raynpu").warning(
            "The vocabulary has grown, and %s, which did not train, is made for the old one. A server may refuse the "
            "export, or the added tokens. model.text_only=true exports the text model alone.",
            part,
        )
    if untrained and untrained.wrapper:
        wrap_config(folder, untrained.wrapper)
        for name in untrained.files.keys() - {CONFIG}:
            (folder / name).write_bytes(untrained.files[name])


def _save_weights(
    meta_model: PreTrainedModel,
    weights: Mapping[str, Tensor],
    folder: Path,
    dtype: torch.dtype,
    form: _StoredForm,
    untrained: Untrained | None,
) -> None:
    # A tied weight is stored once.
    tied = dict(meta_model.named_parameters(remove_duplicate=False)).keys() - dict(meta_model.named_parameters()).keys()
    tensors = {name: tensor for name, tensor in meta_model.state_dict().items() if name not in tied}
    # transformers loads these in fp32 whatever the model's type, such as a router's bias.
    wide = names_kept_in_fp32(meta_model)
    dtypes = {name: torch.float32 if any(part in name for part in wide) else dtype for name in tensors}
    # The size of each `_Piece`, and of each untrained tensor by its key.
    sizes: dict[Any, int] = {}
    for names in form.groups(tensors):
        size = sum(tensors[name].numel() * dtypes[name].itemsize for name in names)
        experts = range(len(tensors[names[0]])) if names[0] in form.stacks else [None]
        sizes |= {_Piece(names, expert): size // len(experts) for expert in experts}
    sizes |= untrained.sizes if untrained else {}
    split: Any = split_state_dict_into_shards_factory(
        sizes, get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=FILE_BYTES
    )
    read_expert = _expert_reader(weights)
    files: dict[str, str] = {}
    for file, entries in split.filename_to_tensors.items():
        pieces = [entry for entry in entries if isinstance(entry, _Piece)]
        whole = [name for piece in pieces if piece.expert is None for name in piece.names]
        stored = form.convert({name: cast_for_export(name, weights[name], dtypes[name]) for name in whole})
        for name, expert in ((piece.names[0], piece.expert) for piece in pieces if piece.expert is not None):
            keys = form.stacks[name].keys_of(expert)
            parts = cast_for_export(name, read_expert(name, expert), dtypes[name]).chunk(len(keys))
            stored.update(zip(keys, parts, strict=True))
        if untrained:
            stored |= {key: untrained.tensors[key] for key in entries if isinstance(key, str)}
        safetensors.torch.save_file({n: t.contiguous() for n, t in stored.items()}, folder / file, {"format": "pt"})
        files |= dict.fromkeys(stored, file)
        del stored
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _save_configs(meta_model: PreTrainedModel, folder: Path, dtype: torch.dtype, is_changed: bool) -> None:
    config = copy.deepcopy(meta_model.config)
    config.architectures = [type(meta_model).__name__]
    for part in [config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))]:
        part.dtype = dtype
    config.save_pretrained(folder)
    add_older_names(folder, type(config))
    if is_changed:
        stated = read_json_object(str(folder / "config.json"))
        stated["model_type"] = _CHANGED + stated.get("model_type", "")
        (folder / "config.json").write_text(json.dumps(stated, indent=2))
    if meta_model.can_generate():
        # `save_pretrained` refuses settings that published models have, such as a temperature without sampling.
        meta_model.generation_config.to_json_file(folder / "generation_config.json")


def _expert_reader(weights: Mapping[str, Tensor]) -> Callable[[str, int], Tensor]:
    if isinstance(weights, RowWeights):
        return lambda name, expert: weights.rows(name, range(expert, expert + 1))[0]
    # Other weights come whole, so a stack is kept while its experts are written.
    stack = lru_cache(maxsize=1)(weights.__getitem__)
    return lambda name, expert: stack(name)[expert].clone()


def add_stop_tokens(folder: Path, template: ChatTemplate) -> None:
    """Adds the chat template's end-of-turn tokens to `eos_token_id`, so that generation stops after a turn."""
    if not (tokens := template.stop_tokens):
        logging.getLogger("raynpu").warning(
            "The chat template ends a turn with %r, which is several tokens, so transformers will not stop there. "
            "Pass it to `generate` in stop_strings, or end turns with one of the tokenizer's special tokens.",
            template.answer_endings[0],
        )
    if (file := folder / "generation_config.json").exists():
        settings = read_json_object(str(file))
        known = settings.get("eos_token_id", [])
        known = known if isinstance(known, list) else [known]
        if added := sorted(set(tokens) - set(known)):
            file.write_text(json.dumps(settings | {"eos_token_id": [*known, *added]}, indent=2))


def add_tokenizer(folder: Path, tokenizer: Tokenizer, is_chat: bool) -> None:
    """Writes the tokenizer as the run used it."""
    # A template brings its own special tokens.
    as_used = tokenizer if tokenizer.special_tokens or is_chat else tokenizer.without_special_tokens()
    if not save_tokenizer(as_used, folder):
        logging.getLogger("raynpu").warning(
            "AutoTokenizer will not tokenize as this run did, since it puts the family's own rules in place of those "
            "in tokenizer.json. Load the export's tokenizer with PreTrainedTokenizerFast.from_pretrained instead."
        )


def is_of_changed_model(source: str) -> bool:
    """Whether `source` is the export of a model that the user's `build_model` has changed."""
    return str(family_in(source)).startswith(_CHANGED)
