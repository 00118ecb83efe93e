"""The work that is counted: real models' layers and proportions at an eighth of their width, on two ranks."""

from dataclasses import dataclass, field, replace

RANKS = 2
MICRO_BATCHES = 4
MICRO_BATCH = 2
LORA_RANK = 8
CLASSES = 19
# DDP lays its buckets out anew in the second step. The steps before the counted one save time with short sequences.
COUNTED_STEP = 3
WARM_UP_LENGTH = 16

# The vocabulary and the context of 4,096 are an eighth too. A head keeps its width, so there are fewer.
_QWEN3 = {"vocab_size": 151_936 // 8, "head_dim": 128, "num_key_value_heads": 1, "max_position_embeddings": 4096}
_QWEN3_0_6B = _QWEN3 | {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 2}
_QWEN3_0_6B |= {"num_hidden_layers": 28, "tie_word_embeddings": True}
# Of its 48 layers, which are all alike, 4 are kept.
_QWEN3_30B = _QWEN3 | {"hidden_size": 256, "moe_intermediate_size": 96, "num_attention_heads": 4}
_QWEN3_30B |= {"num_hidden_layers": 4, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}


@dataclass(frozen=True)
class Work:
    # A family of transformers, or "deeplabv3plus".
    family: str
    model: dict = field(default_factory=dict)
    # ddp, zero2, fsdp, or experts: FSDP with the experts divided.
    engine: str = "ddp"
    lora: bool = False
    # Tokens in a sequence, or pixels along an image's side.
    length: int = 4096 // 8


DENSE = Work("qwen3", _QWEN3_0_6B)
ZERO = replace(DENSE, engine="zero2")
FSDP = replace(DENSE, engine="fsdp")
LORA = replace(DENSE, lora=True)
MIXTURE = Work("qwen3_moe", _QWEN3_30B, "experts")
DEEPLAB = Work("deeplabv3plus", length=64)

_ENGINES = {
    "ddp": {"name": "ddp"},
    "zero2": {"name": "deepspeed", "zero_stage": 2},
    "fsdp": {"name": "fsdp"},
    "experts": {"name": "fsdp", "expert_parallel": RANKS},
}


def recipe(work, counts_path):
    """The layers of raynpu's config. No step but the first and the last logs or saves."""
    common = {
        "train": {
            "steps": COUNTED_STEP + 1,
            "batch_size": RANKS * MICRO_BATCHES * MICRO_BATCH,
            "micro_batch_size": MICRO_BATCH,
        },
        "engine": _ENGINES[work.engine] | {"precision": "bf16"},
        "optimizer.name": "adamw",
        "cluster": {"launcher": "local", "device": "npu", "workers": RANKS},
        "recovery.snapshot_every": 1000,
        "eval.enabled": False,
        "mlflow.enabled": False,
        "callbacks": [{"name": "benchmarks.counting.counter:CountAStep", "arguments": {"path": str(counts_path)}}],
    }
    if work.family == "deeplabv3plus":
        model = {"arch": work.family, "encoder": "resnet50", "norm": "sync"}
        return [
            common,
            {"task": "segmentation", "model": model, "data": {"layout": "shapes", "crop_size": work.length}},
        ]
    model = {"family": work.family, "config": work.model} | ({"lora": {"rank": LORA_RANK}} if work.lora else {})
    phases = [{"from_step": COUNTED_STEP, "seq_len": work.length, "micro_batch_size": MICRO_BATCH}]
    data = {"train": "builtin://python-docs", "tokenizer": "bytes", "seq_len": WARM_UP_LENGTH}
    return [common, {"model": model, "data": data, "train.phases": phases}]
