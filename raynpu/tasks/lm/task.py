"""Next-token prediction with a transformers model."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from raynpu.config.schema import Config
from raynpu.data.loader import Samples
from raynpu.data.text import schema as data_schema
from raynpu.data.text.corpus import Splits
from raynpu.data.text.packing import Packed, document_layout
from raynpu.data.text.spec import TextSpec
from raynpu.data.text.tokenizer import load_tokenizer
from raynpu.data.text.windows import IGNORED, Scored
from raynpu.models.causal_lm import loss_head, parallel_plans
from raynpu.models.causal_lm import schema as model_schema
from raynpu.models.causal_lm.generation import Sampling, continue_tokens
from raynpu.models.causal_lm.isolation import isolating
from raynpu.models.causal_lm.spec import CausalLmSpec
from raynpu.tasks.base import Task, overrides
from raynpu.tasks.lm import scores


class LanguageModelTask(Task):
    """`task: lm`. A batch holds `inputs` and `targets`, [samples, tokens]; a target of -100 does not count."""

    ModelConfig = model_schema.ModelConfig
    DataConfig = data_schema.DataConfig
    model_spec: CausalLmSpec

    def __init__(self, config: Config[model_schema.ModelConfig, data_schema.DataConfig]) -> None:
        super().__init__(config)
        self.tokenizer = load_tokenizer(config.data.tokenizer, config.data.special_tokens)
        self.model_spec = CausalLmSpec(
            config, self.build_model, self.blocks, self.tokenizer, overrides(self, "build_model")
        )
        # The transformers config that `model.family` and `model.config` describe.
        self.model_config = self.model_spec.model_config
        # An id among the rows that only pad the vocabulary means that another tokenizer made the file.
        vocabulary = config.model.config.get("vocab_size", self.tokenizer.size)
        self._splits = Splits(config.data, config.eval, self.tokenizer, vocabulary)
        self.data_spec = TextSpec(self._splits, self.tokenizer)

    def build_model(self) -> nn.Module:
        return self.model_spec.build_stock()

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        return parallel_plans.blocks_of(model) if isinstance(model, PreTrainedModel) else []

    def dataset(self, split: str) -> Samples | None:
        """A sample is a row of token ids, one longer than its targets."""
        return self._splits.get(split)

    def collate(self, samples: list[Any]) -> dict[str, Any]:
        if isinstance(samples[0], Scored):
            return scores.collate_scored(samples, self.tokenizer)
        if isinstance(samples[0], Packed):
            inputs, targets, starts = zip(*samples, strict=True)
            rows = {"inputs": torch.from_numpy(np.stack(inputs)), "targets": torch.from_numpy(np.stack(targets))}
            return rows | document_layout(list(starts), len(inputs[0]))
        windows = torch.from_numpy(np.stack(samples)).long()
        return {"inputs": windows[:, :-1].clamp(min=0), "targets": windows[:, 1:].contiguous()}

    def count_targets(self, batch: dict[str, Tensor]) -> dict[str, int]:
        count = int((batch["targets"] != IGNORED).sum())
        return {"tokens": count, "z_loss": count} if self.config.model.z_loss else {"tokens": count}

    def loss(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        with self.forward_context(model, batch):
            return loss_head.loss_terms(model, batch["inputs"], batch["targets"], self.config.model.z_loss)

    def evaluate(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        with self.forward_context(model, batch):
            losses, hits = loss_head.losses_and_hits(model, batch["inputs"], batch["targets"])
        corpora = len(self._splits.names(self.config.eval.split)) if "corpus" in batch else 0
        return scores.sums_of(batch, losses, hits, corpora)

    def summarize(self, sums: dict[str, Tensor]) -> dict[str, float]:
        evaluation = self.config.eval
        names = self._splits.names(evaluation.split) if "corpus_tokens" in sums else []
        return scores.metrics_of(sums, names, evaluation.benchmark == "lambada")

    def fingerprint(self) -> str:
        samples: Any = self._splits.get("train")
        if samples is not None and id(self.dataset("train")) == id(samples):
            return f"{samples.fingerprint()}, seq_len {self.config.data.seq_len}"
        return super().fingerprint()

    def forward_context(self, model: nn.Module, batch: Any) -> AbstractContextManager[None]:
        if not self.config.data.isolates_documents:
            return nullcontext()
        return isolating(model, batch["positions"], batch["document_ends"])

    def closing_sample(self, weights: Mapping[str, Tensor]) -> str | None:
        evaluation = self.config.eval
        held_out = self._splits.streams(evaluation.split) if evaluation.enabled else []
        streams = held_out or self._splits.streams("train")
        if not streams or not isinstance(self.model_spec.meta_model, PreTrainedModel):
            return None
        unknown_tokenizer = self.tokenizer.is_bytes and streams[0].tokens.itemsize > 1
        if unknown_tokenizer:
            return None
        prompt = [int(token) for token in streams[0].tokens[:16]]
        model, count = self.model_spec.restore(weights), 200 if self.tokenizer.is_bytes else 50
        return self.tokenizer.decode(prompt + continue_tokens(model, self.tokenizer, prompt, Sampling(count)))
