"""Fused attention, for batches of equal length and for packed sequences. Prefix masks are not emulated."""

from itertools import pairwise

import torch

from .checks import require, require_one_float_dtype, require_second_generation

NAME = "npu_fusion_attention"
UNLIMITED = 2147483647
COMPRESSED_MASK_SIZE = 2048
MOST_SEQUENCES, MOST_TOKENS = 2**10, 2**20
DEFAULT_MASK, ALL_MASK, LEFT_UP_CAUSAL, RIGHT_DOWN_CAUSAL, BAND = range(5)

# From each layout, once H has been split into heads N and their size D, to batch, heads, sequence, size.
TO_BNSD = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (1, 2, 0, 3)}


def fusion_attention(*args, **kwargs):
    """Dropout takes its seed from the device's generator, and the backward operator is given that seed."""
    query, keep_prob = args[0], args[9] if len(args) > 9 else kwargs.get("keep_prob", 1.0)
    seed = int(torch.randint(2**31, (), device="npu")) if keep_prob < 1 and query.is_cpu else 0
    return *attend(*args, **kwargs | {"seed": seed}), query.new_empty(0), seed, 0, 0


def attend(
    query,
    key,
    value,
    head_num,
    input_layout,
    pse=None,
    padding_mask=None,
    atten_mask=None,
    scale=1.0,
    keep_prob=1.0,
    pre_tockens=UNLIMITED,
    next_tockens=UNLIMITED,
    inner_precise=0,
    prefix=None,
    actual_seq_qlen=None,
    actual_seq_kvlen=None,
    sparse_mode=DEFAULT_MASK,
    gen_mask_parallel=True,
    sync=False,
    softmax_layout="",
    sink=None,
    dropout_mask=None,
    seed=0,
    offset=0,
):
    require_second_generation(NAME)
    require_one_float_dtype(NAME, query, key, value, pse)
    if sparse_mode > BAND or sink is not None or dropout_mask is not None:
        raise NotImplementedError(f"{NAME}: sparse modes above 4, sink and dropout_mask are not emulated")
    require(padding_mask is None, f"{NAME}: padding_mask is not supported")
    require(0 < keep_prob <= 1, f"{NAME}: keep_prob must be in (0, 1]")

    masking = atten_mask, sparse_mode, pre_tockens, next_tockens
    dropout = keep_prob, torch.Generator().manual_seed(seed)
    if input_layout != "TND":
        return _attend(query, key, value, head_num, input_layout, pse, masking, scale, dropout)
    if pse is not None or (atten_mask is not None and sparse_mode < LEFT_UP_CAUSAL):
        raise NotImplementedError(f"{NAME}: TND is emulated without pse, and with compressed masks only")
    require(query.dim() == key.dim() == value.dim() == 3, f"{NAME}: the inputs are not laid out as TND")
    require(key.shape == value.shape, f"{NAME}: key and value differ in shape")
    of_queries, of_keys = _lengths(actual_seq_qlen, query), _lengths(actual_seq_kvlen, key)
    require(len(of_queries) == len(of_keys), f"{NAME}: queries and keys differ in their number of sequences")
    sequences = zip(query[None].split(of_queries, 1), *(t[None].split(of_keys, 1) for t in (key, value)), strict=True)
    results = [_attend(*sequence, head_num, "BSND", None, masking, scale, dropout) for sequence in sequences]
    outputs, *statistics = zip(*results, strict=True)
    row_max, row_sum = (torch.cat(parts, 2)[0].transpose(0, 1) for parts in statistics)
    return torch.cat(outputs, 1)[0], row_max, row_sum


def _lengths(ends, packed):
    require(ends, f"{NAME}: TND needs actual_seq_qlen and actual_seq_kvlen")
    require(len(ends) <= MOST_SEQUENCES, f"{NAME}: TND takes at most {MOST_SEQUENCES} sequences")
    require(len(packed) <= MOST_TOKENS, f"{NAME}: TND takes at most {MOST_TOKENS} tokens")
    lengths = [end - start for start, end in pairwise([0, *ends])]
    require(min(lengths) >= 0 and ends[-1] == len(packed), f"{NAME}: the lengths must be cumulative, and end at T")
    if 0 in lengths:
        raise NotImplementedError(f"{NAME}: empty sequences are not emulated")
    return lengths


def _attend(query, key, value, head_num, input_layout, pse, masking, scale, dropout):
    atten_mask, sparse_mode, pre_tockens, next_tockens = masking
    queries, keys, values = _split_heads(query, key, value, head_num, input_layout)
    scores = queries @ keys.transpose(-1, -2)
    scores = scale * (scores if pse is None else scores + pse.float())
    if atten_mask is not None:
        hidden = _hidden_positions(atten_mask, scores.shape, sparse_mode, pre_tockens, next_tockens)
        scores = scores.masked_fill(hidden, torch.finfo(scores.dtype).min)
    weights, (keep_prob, generator) = scores.softmax(-1), dropout
    if keep_prob < 1 and weights.is_cpu:
        weights = weights * (torch.rand(weights.shape, generator=generator) < keep_prob) / keep_prob
    output = _to_layout(weights @ values, input_layout).to(query.dtype)

    # The kernel keeps eight copies of each row's statistics.
    row_max = scores.detach().amax(-1, keepdim=True)
    row_sum = (scores.detach() - row_max).exp().sum(-1, keepdim=True)
    return output, row_max.repeat(1, 1, 1, 8), row_sum.repeat(1, 1, 1, 8)


def _split_heads(query, key, value, head_num, layout):
    """The three inputs as float32 BNSD, with grouped keys and values repeated for each of their query heads."""
    require(layout in TO_BNSD, f"{NAME}: unknown input_layout {layout!r}")
    tensors = [query, key, value]
    require(all(tensor.dim() == len(layout) for tensor in tensors), f"{NAME}: the inputs are not laid out as {layout}")
    require(1 <= head_num <= 256, f"{NAME}: head_num must be from 1 to 256")
    if layout.endswith("H"):
        require(query.size(-1) % head_num == 0, f"{NAME}: head_num does not divide the hidden size")
        tensors = [tensor.unflatten(-1, (-1, query.size(-1) // head_num)) for tensor in tensors]
    queries, keys, values = (tensor.permute(TO_BNSD[layout]).float() for tensor in tensors)

    require(queries.size(1) == head_num, f"{NAME}: query has {queries.size(1)} heads, but head_num is {head_num}")
    require(head_num % keys.size(1) == 0, f"{NAME}: the query heads must be a multiple of the key heads")
    require(queries.size(0) == keys.size(0), f"{NAME}: query and key differ in batch size")
    require(keys.shape[:3] == values.shape[:3], f"{NAME}: key and value differ in shape")
    require(values.size(3) <= keys.size(3) == queries.size(3) <= 768, f"{NAME}: unsupported head dimensions")
    group_size = head_num // keys.size(1)
    return queries, keys.repeat_interleave(group_size, 1), values.repeat_interleave(group_size, 1)


def _to_layout(output, layout):
    output = output.movedim((0, 1, 2, 3), TO_BNSD[layout]).contiguous()
    return output.flatten(2) if layout.endswith("H") else output


def _hidden_positions(mask, scores_shape, sparse_mode, pre_tokens, next_tokens):
    require(mask.dtype in (torch.bool, torch.uint8), f"{NAME}: atten_mask must be bool or uint8")
    mask = mask.bool()
    batch, heads, rows, columns = scores_shape
    ahead = torch.arange(columns, device=mask.device) - torch.arange(rows, device=mask.device)[:, None]
    if sparse_mode in (RIGHT_DOWN_CAUSAL, BAND):
        ahead = ahead - (columns - rows)

    if sparse_mode in (DEFAULT_MASK, ALL_MASK):
        fits = mask.shape[-2:] == (rows, columns) and mask.shape[:-2] in ((), (1, 1), (batch, 1), (batch, heads))
        require(fits, f"{NAME}: atten_mask must be SS, 11SS, B1SS or BNSS")
    else:
        is_compressed = mask.shape == (COMPRESSED_MASK_SIZE, COMPRESSED_MASK_SIZE)
        require(is_compressed, f"{NAME}: sparse_mode {sparse_mode} needs a 2048 x 2048 atten_mask")
        # The triangle is read rather than assumed, so that a wrong one gives a wrong result, as documented.
        middle = COMPRESSED_MASK_SIZE // 2
        past_diagonal = ahead - next_tokens if sparse_mode == BAND else ahead
        mask = mask[middle][(middle + past_diagonal).clamp(0, COMPRESSED_MASK_SIZE - 1)]

    if sparse_mode in (DEFAULT_MASK, BAND):
        return mask | (ahead > next_tokens) | (ahead < -pre_tokens)
    return mask
