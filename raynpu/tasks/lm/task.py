"""Next-token prediction with a transformers model."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from raynpu.config.schema import Config
from raynpu.data.loader import Samples
from raynpu.data.text import schema
from raynpu.data.text.corpus import Splits
from raynpu.data.text.tokenizer import load_tokenizer
from raynpu.data.text.windows import IGNORED, Scored
from raynpu.distributed.meta_init import give_values, meta_init
from raynpu.errors import InputError
from raynpu.kernels.interface import Kernels
from raynpu.models.causal_lm import export, pretrained
from raynpu.models.causal_lm import parallel_plans as parallel
from raynpu.models.causal_lm.apply_kernels import tune
from raynpu.models.causal_lm.causality import check_causal
from raynpu.models.causal_lm.chunked_loss import LossHead, fusable_row_loss, plain_row_loss, score
from raynpu.models.causal_lm.cost import layer_configs, sample_cost
from raynpu.models.causal_lm.families import generation_config, transformers_config
from raynpu.models.causal_lm.generation import Sampling, continue_tokens
from raynpu.models.causal_lm.initialization import check_output_layers, initial_weights
from raynpu.models.causal_lm.schema import ModelConfig
from raynpu.tasks.base import SampleCost, Task
from raynpu.tasks.lm import scores

_ARCHITECTURE = ("num_attention_heads", "num_key_value_heads", "use_parallel_residual", "tie_word_embeddings")


class LanguageModelTask(Task):
    ModelConfig = ModelConfig
    DataConfig = schema.DataConfig
    _uses_kernels = True
    _loader_module = "raynpu.tasks.lm.generation"

    def __init__(self, config: Config[ModelConfig, schema.DataConfig]) -> None:
        super().__init__(config)
        self.tokenizer = load_tokenizer(config.data.tokenizer, config.data.special_tokens)
        self.model_config = transformers_config(config.model, self.tokenizer, config.data.seq_len)
        self._generation = generation_config(config.model)
        # An id among the rows that only pad the vocabulary means that another tokenizer made the file.
        vocabulary = config.model.config.get("vocab_size", self.tokenizer.size)
        self._parts = Splits(config.data, config.eval, self.tokenizer, vocabulary)

    def build_model(self) -> nn.Module:
        return self._restore(self._start()[1]).train()

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        return parallel.blocks_of(model)

    def dataset(self, split: str) -> Samples | None:
        return self._parts.get(split)

    def collate(self, samples: list[Any]) -> dict[str, Tensor]:
        if isinstance(samples[0], Scored):
            return scores.collate_scored(samples, self.tokenizer)
        windows = torch.from_numpy(np.stack(samples))
        return {"inputs": windows[:, :-1].clamp(min=0), "targets": windows[:, 1:].contiguous()}

    def count_targets(self, batch: dict[str, Tensor]) -> dict[str, int]:
        return {"tokens": int((batch["targets"] != IGNORED).sum())}

    def loss(self, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        result = self._forward(model, batch)
        return {"tokens": result if isinstance(result, Tensor) else result[0].sum()}

    def evaluate(self, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        losses, hits = self._forward(model, batch)
        return scores.sums_of(batch, losses, hits, len(self._parts.names(self.config.eval.split)))

    def _forward(self, model: Any, batch: dict[str, Tensor]) -> Any:
        head = model.get_output_embeddings()
        if isinstance(head, LossHead):
            return head(model.base_model(input_ids=batch["inputs"], use_cache=False)[0], batch["targets"])
        logits = model(input_ids=batch["inputs"], use_cache=False).logits
        return score(logits.flatten(0, 1), batch["targets"].flatten())

    def summarize(self, sums: dict[str, Tensor]) -> dict[str, float]:
        evaluation = self.config.eval
        return scores.metrics_of(sums, self._parts.names(evaluation.split), evaluation.benchmark == "lambada")

    def fingerprint(self) -> str:
        samples: Any = self._parts.get("train")
        return f"{samples.fingerprint()}, seq_len {self.config.data.seq_len}"

    def _check_data(self, splits: list[str]) -> None:
        self._parts.check(splits)

    def _check_model(self, outline: nn.Module) -> None:
        check_causal(outline, self._restore, self.config.data.seq_len)

    def _data_files(self, splits: list[str]) -> list[str]:
        return self._parts.token_files(splits)

    def _data_digests(self) -> dict[str, str]:
        return {stream.path: stream.digest() for stream in self._parts.streams("train")}

    def _data_keys(self) -> dict[str, str]:
        return self._parts.keys

    def _use_data_keys(self, keys: dict[str, str]) -> None:
        self._parts.keys = dict(keys)

    def _outline(self) -> nn.Module:
        try:
            with torch.device("meta"):
                outline = self._unfilled()
            self._check_rotary_width(outline)
        except (ValueError, TypeError, KeyError, RuntimeError, AssertionError) as error:
            raise InputError(f"model.config does not build a {self.config.model.family}: {error!r}") from None
        check_output_layers(outline, self.config.model)
        return outline

    def _unfilled(self) -> Any:
        config = copy.deepcopy(self.model_config)
        with meta_init(), no_init_weights():
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
        model.tie_weights()
        if self._generation:
            model.generation_config = copy.deepcopy(self._generation)
        return model

    def _start(self) -> tuple[nn.Module, Mapping[str, Tensor]]:
        return self._unfilled(), initial_weights(self._unfilled(), self.config.model, self.config.run.seed)

    def _output_layers(self, model: Any) -> list[nn.Module]:
        return [model.get_output_embeddings()]

    def _tensor_parallel_degrees(self) -> list[int]:
        return parallel.degrees(self.model_config)

    def _check_tensor_parallel(self) -> None:
        parallel.check_degree(self.model_config, self.config.engine.tensor_parallel)

    def _tensor_parallel_plan(self, model: nn.Module) -> dict[str, Any]:
        return parallel.tensor_parallel_plan(model)

    def _check_rotary_width(self, outline: nn.Module) -> None:
        config = layer_configs(self.model_config)[0]
        frequencies = getattr(getattr(outline.base_model, "rotary_emb", None), "inv_freq", None)
        if frequencies is not None:
            width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
            if 2 * len(frequencies) > width:
                raise InputError(f"model.config gives heads of width {width}; rotary embedding needs an even width.")

    def _architecture(self) -> dict[str, Any]:
        first = layer_configs(self.model_config)[0]
        fields = {f"model.config.{name}": getattr(first, name, None) for name in _ARCHITECTURE}
        return {"model.family": self.config.model.family} | fields

    def _sample_cost(self, outline: Any) -> SampleCost:
        return sample_cost(outline, self.config.data.seq_len)

    def _checkpoint_activations(self, model: Any) -> None:
        if not model.supports_gradient_checkpointing:
            raise InputError(f"engine.activation_checkpointing is not supported by {self.config.model.family}.")
        model.gradient_checkpointing_enable({"use_reentrant": False})

    @contextmanager
    def _tuned(self, model: nn.Module, kernels: Kernels) -> Iterator[list[str]]:
        with ExitStack() as undo:
            yield tune(model, kernels, undo)

    def _compile(self, model: Any, backend: str) -> None:
        model.base_model.compile(backend=backend)
        head = model.get_output_embeddings()
        if isinstance(head, LossHead) and head.row_loss is plain_row_loss:
            head.row_loss = torch.compile(fusable_row_loss, backend=backend, dynamic=False)

    def _restore(self, weights: Mapping[str, Tensor]) -> nn.Module:
        model = self._unfilled()
        for name, parameter in model.named_parameters():
            give_values(parameter, weights[name])
        for name, buffer in model.named_buffers():
            buffer.copy_(weights.get(name, buffer))
        return model.eval()

    def _export(self, weights: Mapping[str, Tensor], folder: Path) -> None:
        export.save(self._outline(), weights, folder)
        self.tokenizer.save(str(folder))
        if difference := self.tokenizer.difference_in(str(folder)):
            logging.getLogger("raynpu").warning("Warning about the exported model: %s", difference)

    def _keep_with_run(self, folder: Path) -> None:
        if not self.tokenizer.is_bytes:
            self.tokenizer.save(str(folder / "tokenizer"))

    @classmethod
    def _pretrained_config(cls, source: str) -> dict[str, Any]:
        return pretrained.config_layer(source)

    def _pretrained_weights(self, source: str) -> Mapping[str, Tensor]:
        return pretrained.weights(source, self._outline())

    def _sample(self, weights: Mapping[str, Tensor]) -> str | None:
        evaluation = self.config.eval
        held_out = self._parts.streams(evaluation.split) if evaluation.enabled else []
        source = (held_out or self._parts.streams("train"))[0]
        prompt = [int(token) for token in source.tokens[:16]]
        unknown_tokenizer = self.tokenizer.is_bytes and source.tokens.itemsize > 1
        if unknown_tokenizer:
            return None
        model, count = self._restore(weights), 200 if self.tokenizer.is_bytes else 50
        return self.tokenizer.decode(prompt + continue_tokens(model, self.tokenizer, prompt, Sampling(count)))
