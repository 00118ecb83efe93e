"""Llama 7B's state under AdamW, as FSDP cuts it among 1,024 ranks. None of it has values."""

import json
import math
import struct

import torch
import xxhash

from raynpu.distributed.tensor_shard import TensorShard

RANKS = 1024
ON_A_NODE = 8
MEASURED_RANK = 517
WIDTH = 4096
INNER = 11008
LAYERS = 32
VOCABULARY = 32000
LLAMA_7B = {
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 32,
    "vocab_size": VOCABULARY,
}
_LAYER = {
    **{f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"},
    "mlp.gate_proj": (INNER, WIDTH),
    "mlp.up_proj": (INNER, WIDTH),
    "mlp.down_proj": (WIDTH, INNER),
    "input_layernorm": (WIDTH,),
    "post_attention_layernorm": (WIDTH,),
}
_WEIGHTS = {"model.embed_tokens": (VOCABULARY, WIDTH), "model.norm": (WIDTH,), "lm_head": (VOCABULARY, WIDTH)}
_WEIGHTS |= {f"model.layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in _LAYER.items()}
SHAPES = {
    f"{kind}/{name}.weight": shape
    for kind in ("model", "optimizer/exp_avg", "optimizer/exp_avg_sq")
    for name, shape in _WEIGHTS.items()
}
LAYOUT = {"workers": RANKS, "micro_batches": 1, "engine": "FSDP", "precision": "bf16", "device": "npu", "threads": None}
STARTED = {"pid": 1, "device": "npu:0", "backend": "hccl", "chip": "simulated", "precision": "bf16"}
STARTED |= {"fused_ops": [], "peak_tflops": None}


def spans_of(rank):
    """Each tensor's name, shape, and the start and count of this rank's elements."""
    for name, shape in SHAPES.items():
        rows = -(-shape[0] // RANKS)
        width = math.prod(shape[1:])
        first = min(rank * rows, shape[0])
        yield name, shape, first * width, (min(first + rows, shape[0]) - first) * width


def pieces_of(rank, device):
    return [
        TensorShard(name, shape, torch.ones(n, device=device), start, "sharded")
        for name, shape, start, n in spans_of(rank)
    ]


class Shard:
    """A file of zeros. Only the rank that is read back has a true checksum."""

    def __init__(self, rank):
        header = {}
        size = 0
        for name, _, _, count in spans_of(rank):
            if count:
                header[name] = {"dtype": "F32", "shape": [count], "data_offsets": [size, size := size + 4 * count]}
        text = json.dumps(header).encode()
        self.rank = rank
        self._head = struct.pack("<Q", len(text)) + text
        self.size = len(self._head) + size
        self.checksum = xxhash.xxh3_64_hexdigest(self._head + bytes(size)) if rank == MEASURED_RANK else "0" * 16

    def write(self, run, step, tag):
        file = run / f"checkpoints/step-{step:08d}/rank{self.rank:05d}-{tag}.safetensors"
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("wb") as opened:
            opened.write(self._head)
            opened.truncate(self.size)
        return {"name": file.name, "size": self.size, "xxh3_64": self.checksum}
