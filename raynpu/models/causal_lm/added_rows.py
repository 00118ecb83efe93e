"""Gives a trained model's embeddings and output layer a row for each token that was added to its tokenizer."""

import copy
from collections.abc import Mapping

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from raynpu.data import hub
from raynpu.distributed.meta_init import LazyWeights, RowWeights

Shapes = Mapping[str, tuple[int, ...]]


def vocabulary_fields(values: Mapping[str, object], size: int) -> list[str]:
    """Returns the config's fields that state a vocabulary of that size. Gemma 3n has two tables of tokens."""
    return [name for name, value in values.items() if "vocab_size" in name and value == size]


def token_modules(config: PreTrainedConfig) -> list[str]:
    """Returns the names of the input embeddings and the output layer."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return [name for name, module in model.named_modules() if module in ends]


def config_before_adding(source: str, config: PreTrainedConfig, tokens: int) -> PreTrainedConfig | None:
    """Returns `config` with the vocabulary of the pretrained `source`, or None if that has a row for each token."""
    folder = hub.fetch(source, ["config.json"])
    try:
        stored = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config().vocab_size
    except Exception:  # Its validators raise errors of their own kinds. Reading the weights says what is wrong.
        return None
    if stored >= tokens:
        return None
    smaller = copy.deepcopy(config)
    for name in vocabulary_fields(vars(config), config.vocab_size):
        setattr(smaller, name, stored)
    return smaller


def lacks_only_rows(stored: Shapes, wanted: Shapes, vocabulary: int, tokens: int) -> bool:
    """Returns whether the stored shapes differ from the wanted ones in rows for added tokens, and in nothing else."""
    if stored.keys() != wanted.keys() or stored == wanted:
        return False
    differing = [(stored[name], shape) for name, shape in wanted.items() if stored[name] != shape]
    return all(now[:1] == (vocabulary,) and then[1:] == now[1:] and then[0] < tokens for then, now in differing)


def with_added_rows(weights: Mapping[str, Tensor], model: PreTrainedModel) -> Mapping[str, Tensor]:
    """Returns the weights with as many rows as the model has, in each tensor that has a row for each token."""
    vocabulary = model.config.vocab_size
    wanted = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    tables = {name for name, shape in wanted.items() if shape[:1] == (vocabulary,)}

    def read(name: str) -> Tensor:
        return _grown(weights[name], vocabulary) if name in tables else weights[name]

    if not isinstance(weights, RowWeights):
        return LazyWeights(weights, read)

    def read_rows(name: str, rows: range | None) -> Tensor:
        if rows is None:
            return read(name)
        if name in tables and rows.stop > weights.shapes[name][0]:
            return read(name)[rows.start : rows.stop]
        return weights.rows(name, rows)

    shapes = {name: wanted[name] if name in tables else shape for name, shape in weights.shapes.items()}
    return RowWeights(shapes, read_rows)


def _grown(table: Tensor, rows: int) -> Tensor:
    """Appends the mean row, which makes a new token no likelier than the average one, whatever the context."""
    missing = rows - len(table)
    if missing <= 0:
        return table
    if not table.is_floating_point():
        # A table of indices, such as each token's experts, has no mean.
        return table[torch.arange(rows) % len(table)]
    # NumPy's sum does not depend on the number of threads, and a LoRA run verifies these rows on every node.
    mean = torch.as_tensor(table.float().numpy().mean(axis=0, dtype=np.float64)).to(table.dtype)
    return torch.cat([table, mean.expand(missing, *table.shape[1:])])
