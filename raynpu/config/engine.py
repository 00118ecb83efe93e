"""The `engine` section: how a model is spread over the workers, and in which precision it runs."""

import math
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from raynpu.config.paths import AnchoredPath
from raynpu.config.section import Section, changeable, of_the_job

PARALLEL_AXES = ("tensor_parallel", "context_parallel", "expert_parallel", "pipeline_parallel")
# The defaults of the parallelism and offload settings, whose other values may suit one cluster only.
NO_PARALLELISM = {
    **dict.fromkeys(PARALLEL_AXES, 1),
    "pipeline_chunks": 1,
    "pipeline_layers": None,
    "shard_over": "all",
    "offload_optimizer": False,
    "offload_parameters": False,
}

DeviceKernel = Literal[
    "rms_norm",
    "rotary",
    "swiglu",
    "geglu",
    "cross_entropy",
    "linear",
    "causal_attention",
    "varlen_attention",
    "grouped_linear",
    "permute",
    "unpermute",
    "short_convolution",
    "gated_delta_rule",
]


class EngineConfig(Section):
    name: Literal["ddp", "deepspeed", "fsdp"] = changeable("ddp", "How gradients are reduced and applied.")
    zero_stage: int = changeable(2, "The ZeRO stage under `deepspeed`. Stage 0 runs as DDP.", ge=0, le=3)
    offload_optimizer: bool = changeable(
        False, "`deepspeed` only: keep the optimizer's state in host memory, and update there."
    )
    offload_parameters: bool = changeable(False, "ZeRO-3 only: keep the weights in host memory between their uses.")
    shard_over: Literal["all", "node"] | PositiveInt = changeable(
        "all", "`fsdp` only: the workers that share one copy of the model. `node` shards in a node and copies across."
    )
    tensor_parallel: PositiveInt = changeable(
        1, "`fsdp` only: the workers of one node that divide each layer.", le=1024
    )
    context_parallel: PositiveInt = changeable(1, "`fsdp` only: the workers that divide each sequence.", le=1024)
    expert_parallel: PositiveInt = changeable(1, "`fsdp` only: the workers that divide each layer's experts.", le=1024)
    overlap_experts: bool = changeable(
        True, "Exchange divided experts' tokens in chunks, each while another's products run. False launches less."
    )
    pipeline_parallel: PositiveInt = changeable(1, "`fsdp` only: the stages that divide the layers.", le=1024)
    pipeline_chunks: PositiveInt = changeable(
        1, "Runs of layers in each stage. Above 1, the schedule is interleaved.", le=64
    )
    pipeline_layers: list[PositiveInt] | None = changeable(
        None, "The layers in each chunk, in the model's order. The default evens out the work.", max_length=4096
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = changeable("auto", "`auto` is bf16 on devices that have it.")
    deepspeed_config: AnchoredPath | None = of_the_job(None, "A DeepSpeed JSON file, which fills the keys left unset.")
    activation_checkpointing: bool | Literal["selective"] | Annotated[float, Field(gt=0, lt=1)] = changeable(
        False,
        "Recompute in the backward pass: each block, a share of them such as 0.5, or with `selective` their "
        "feed-forward parts. If unset, a run that is out of memory raises it.",
    )
    offload_activations: bool = changeable(
        False, "Keep what the backward pass needs in host memory, and copy it behind the compute."
    )
    fused_ops: bool = changeable(True, "False runs plain torch and transformers operators, on any device.")
    disabled_kernels: list[DeviceKernel] = changeable(
        [], "Fused operators of a GPU or NPU to leave unused, such as those that `raynpu selftest` finds slow."
    )
    compile: bool = changeable(False, "Run the model as a graph, through `torch.compile`. Not under ZeRO-3.")
    deterministic: bool = changeable(False, "Use deterministic kernels, for bitwise resume on a GPU or NPU.")
    loss_scale: Literal["dynamic"] | PositiveFloat = changeable("dynamic", "fp16 only. A number is a static scale.")
    initial_loss_scale: PositiveFloat = changeable(65536, "Where a dynamic scale starts.")
    min_loss_scale: PositiveFloat = changeable(1, "The least that a dynamic scale falls to.")
    loss_scale_window: PositiveInt = changeable(1000, "Steps without overflow after which a dynamic scale doubles.")
    loss_scale_hysteresis: PositiveInt = changeable(1, "Overflows after which a dynamic scale starts to halve.")

    @field_validator("activation_checkpointing", mode="before")
    @classmethod
    def _reads_none_and_all_as_booleans(cls, share: object) -> object:
        return bool(share) if share in (0, 1) else share

    def recomputed_layers(self, layers: int) -> int:
        """Returns how many of a rank's layers are recomputed whole. A share is rounded up."""
        share = self.activation_checkpointing
        return 0 if share == "selective" else math.ceil(round(share * layers, 6))

    @property
    def stage(self) -> int:
        """The ZeRO stage in effect."""
        return self.zero_stage if self.name == "deepspeed" else 0

    @property
    def is_ddp(self) -> bool:
        """Whether every rank holds the whole model and the whole optimizer."""
        return self.name != "fsdp" and self.stage == 0

    @property
    def shards_weights(self) -> bool:
        return self.name == "fsdp" or self.stage == 3

    def shard_span(self, workers: int, on_a_node: int) -> int:
        """Returns how many neighbouring workers shard one copy of a stage: the most that `shard_over` allows."""
        wanted = self.shard_over
        in_stage = max(workers // self.pipeline_parallel, 1)
        span = in_stage if wanted == "all" else math.gcd(in_stage, on_a_node if wanted == "node" else wanted)
        return math.lcm(span, self.tensor_parallel, self.expert_parallel)

    @property
    def degrees(self) -> dict[str, int]:
        """The degree of each kind of parallelism that is in use."""
        return {name: degree for name in PARALLEL_AXES if (degree := getattr(self, name)) > 1}

    @property
    def workers_per_sample(self) -> int:
        """The number of workers that process the same samples."""
        return self.tensor_parallel * self.context_parallel * self.pipeline_parallel

    @property
    def replica_workers(self) -> int:
        """The fewest workers that the layout runs on. A run takes a multiple of this."""
        return math.lcm(self.tensor_parallel * self.context_parallel, self.expert_parallel) * self.pipeline_parallel

    @property
    def label(self) -> str:
        """The engine's name in messages, such as `ZeRO-2`."""
        if self.name == "fsdp":
            axes = ", ".join(f"{name.replace('_', ' ')} {degree}" for name, degree in self.degrees.items())
            return f"FSDP with {axes}" if axes else "FSDP"
        return f"ZeRO-{self.stage}" if self.stage else "DDP"
