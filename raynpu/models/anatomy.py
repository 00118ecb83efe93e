"""The sizes of a transformer's parts, from which pipeline stages, memory and traffic are computed."""

from dataclasses import dataclass
from functools import cached_property

from raynpu.config.engine import EngineConfig


@dataclass(frozen=True)
class LayerSize:
    """The parameter counts and widths of one transformer layer."""

    # Parameter counts: sharded by tensor parallelism, replicated by it, and in the stacked experts.
    divided: int
    whole: int
    experts: int
    # The weights that a token is multiplied by.
    active: int
    # The inner width of a dense feed-forward block, or of one expert and of the shared ones.
    dense_width: int
    expert_width: int
    shared_width: int
    # The values that linear attention keeps of a token, and those in fp32 that its backward pass adds.
    linear_kept: int = 0
    linear_recomputed: int = 0


@dataclass(frozen=True)
class Anatomy:
    """The dimensions of a transformer, and the kinds of parallelism that it supports."""

    layers: tuple[LayerSize, ...]
    width: int
    vocabulary: int
    is_tied: bool
    heads: int
    key_value_heads: int
    # The widths of one attention head.
    query_width: int
    value_width: int
    # How many values of a token a layer normalises: in norms of the hidden state, and in norms of each head.
    normalised: int
    normalised_by_heads: int
    is_gated: bool
    experts: int
    choices: int
    has_sequence_parallelism: bool
    may_divide_vocabulary: bool

    @property
    def table(self) -> int:
        """The number of parameters in the embedding. The output layer has as many."""
        return self.vocabulary * self.width

    @cached_property
    def parameters(self) -> int:
        """The number of parameters in the model, without those of the final norm."""
        in_layers = sum(layer.divided + layer.whole + layer.experts for layer in self.layers)
        return in_layers + self.table * (1 if self.is_tied else 2)

    @cached_property
    def active_in_layers(self) -> int:
        return sum(layer.active for layer in self.layers)

    def vocabulary_parts(self, engine: EngineConfig) -> int:
        """Returns the number of shards into which tensor parallelism splits the vocabulary."""
        divides = self.may_divide_vocabulary and self.vocabulary % engine.tensor_parallel == 0
        return engine.tensor_parallel if divides else 1

    def chunk_sizes(self, engine: EngineConfig) -> list[int]:
        """Returns the number of layers in each pipeline chunk. The last stage gets fewer, for its output layer."""
        if engine.pipeline_layers:
            return engine.pipeline_layers
        stages = engine.pipeline_parallel
        output_cost = self.table * len(self.layers) / self.active_in_layers
        sizes = [1] * (stages * engine.pipeline_chunks)
        costs = [0.0] * (stages - 1) + [output_cost]
        for _ in range(len(self.layers) - len(sizes)):
            # Among equals the later stage, which holds fewer micro-batches' activations.
            stage = min(range(stages)[::-1], key=costs.__getitem__)
            sizes[min(range(stage, len(sizes), stages), key=sizes.__getitem__)] += 1
            costs[stage] += 1
        return sizes
