"""The fused operators refuse what CANN's documents refuse, and raynpu keeps within that."""

import pytest
import torch
import torch_npu

from raynpu.kernels import plain
from raynpu.kernels.npu import fused
from tests.emulator.checks import on_npu, ones


def _attend_packed(tokens, ends):
    values = ones(tokens, 1, 1)
    return torch_npu.npu_fusion_attention(*[values] * 3, 1, "TND", actual_seq_qlen=ends, actual_seq_kvlen=ends)


def _multiply(left, right, ends, kind=0, dtype=torch.int64):
    groups = on_npu(*ends, dtype=dtype)
    return torch_npu.npu_grouped_matmul([left], [right], group_list=groups, split_item=2, group_type=kind)


def check_the_limits():
    permute = torch_npu.npu_moe_token_permute
    unpermute = torch_npu.npu_moe_token_unpermute
    places = torch.arange(513, device="npu")
    wide_rows = ones(1000, 1, 2, 128)
    refused = [
        ("1024 sequences", _attend_packed, 1025, list(range(1, 1026))),
        ("1048576 tokens", _attend_packed, 2**20 + 1, [2**20 + 1]),
        ("end at T", _attend_packed, 5, [2, 3]),
        ("at most 200000", torch_npu.npu_cross_entropy_loss, ones(200_001, 3), ones(200_001, dtype=torch.int64)),
        ("below 1000", torch_npu.npu_rotary_mul, wide_rows, wide_rows[:1], wide_rows[:1]),
        ("one type", torch_npu.npu_rms_norm, ones(2, 4), ones(4).half()),
        ("1024 groups", _multiply, ones(2, 3), ones(1025, 3, 2), [2] * 1025),
        ("below 65536", _multiply, ones(2, 2**16), ones(1, 2**16, 2), [2]),
        ("int64", _multiply, ones(2, 3), ones(1, 3, 2), [2], 0, torch.int32),
        ("one type", _multiply, ones(2, 3).half(), ones(1, 3, 2), [2]),
        ("must be transposed", _multiply, ones(2, 3), ones(3, 2), [3], 2),
        ("must be transposed", _multiply, ones(3, 2).T, ones(1, 3, 2), [2]),
        ("cannot be transposed", _multiply, ones(3, 2).T, ones(2, 3).T, [3], 2),
        ("at most 512", permute, ones(1, 2), places[None]),
        ("at most 512", unpermute, ones(513, 2), places.int(), ones(1, 513)),
        ("int32", unpermute, ones(513, 2), places),
    ]
    for said, operator, *arguments in refused:
        with pytest.raises(RuntimeError, match=said):
            operator(*arguments)


def check_attention_reads_its_mask():
    query = torch.randn(2, 4, 5, 8)
    key, value = torch.randn(2, 2, 2, 5, 8)
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    causal = torch.ones(2048, 2048, dtype=torch.bool).triu(1)

    def attend(mask):
        options = {"atten_mask": mask.npu(), "scale": 8**-0.5, "sparse_mode": 2}
        return torch_npu.npu_fusion_attention(query.npu(), key.npu(), value.npu(), 4, "BNSD", **options)[0].cpu()

    torch.testing.assert_close(attend(causal), expected)
    assert not torch.allclose(attend(~causal), expected)
    with pytest.raises(RuntimeError, match="2048 x 2048"):
        attend(causal[:5, :5])


def check_raynpus_operators_keep_within_the_limits():
    logits = torch.randn(200_001, 3)
    targets = torch.randint(3, (200_001,))
    torch.testing.assert_close(
        fused.cross_entropy(logits.npu(), targets.npu()).cpu(), plain.cross_entropy(logits, targets)
    )
    values = torch.randn(1000, 1, 2, 128)
    angles = torch.randn(1, 1, 2, 128)
    found = fused.rotary(values.npu(), angles.npu(), angles.npu())
    torch.testing.assert_close(found.cpu(), plain.rotary(values, angles, angles))
