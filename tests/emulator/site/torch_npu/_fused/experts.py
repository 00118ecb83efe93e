"""The grouped product, and the sorting of tokens by expert. The product is emulated for lists of one tensor only."""

import torch

from .checks import require, require_one_float_dtype, require_second_generation

GROUPED, PERMUTE, UNPERMUTE = "npu_grouped_matmul", "npu_moe_token_permute", "npu_moe_token_unpermute"
MAX_GROUPS, INNER_LIMIT = 1024, 65_536
INDEX_LIMIT, MAX_TOP_K = 16_777_215, 512


def grouped_matmul(x, weight, *, group_list=None, split_item=0, group_type=None, group_list_type=0, **others):
    require(not others, f"{GROUPED}: {', '.join(others)} is not emulated")
    require(len(x) == len(weight) == 1 and split_item in (2, 3), f"{GROUPED}: one tensor each needs split_item 2 or 3")
    (left,), (right,) = x, weight
    _check_factors(left, right, group_type)
    sizes = _group_sizes(group_list, group_list_type)
    require(sum(sizes) == left.size(0 if group_type == 0 else 1), f"{GROUPED}: the groups must cover the whole axis")
    if group_type == 0:
        require(len(sizes) == len(right), f"{GROUPED}: group_list must have one value for each weight")
        products = [rows.float() @ matrix.float() for rows, matrix in zip(left.split(sizes), right, strict=True)]
        return [torch.cat(products).to(left.dtype)]
    products = [a.float() @ b.float() for a, b in zip(left.split(sizes, 1), right.split(sizes), strict=True)]
    # The result is allocated without values, and the documentation does not say that an empty group writes any.
    written = [product if size else product.fill_(torch.nan) for product, size in zip(products, sizes, strict=True)]
    return [torch.stack(written).to(left.dtype)]


def grouped_matmul_shapes(x, weight, *, group_list, group_type, **others):
    groups = [len(group_list)] if group_type == 2 else []
    return [x[0].new_empty(*groups, x[0].size(0), weight[0].size(-1))]


def _check_factors(left, right, group_type):
    require_second_generation(GROUPED)
    require_one_float_dtype(GROUPED, left, right)
    require(group_type in (0, 2), f"{GROUPED}: one tensor each needs group_type 0 or 2")
    require((left.dim(), right.dim()) == (2, 2 if group_type else 3), f"{GROUPED}: wrong dimensions for the group_type")
    require(
        _is_transposed(left) == (group_type == 2), f"{GROUPED}: x must be transposed in group_type 2, and only then"
    )
    require(group_type == 0 or not _is_transposed(right), f"{GROUPED}: weight cannot be transposed in group_type 2")
    inner = max(factor.size(-2 if _is_transposed(factor) else -1) for factor in (left, right))
    require(inner < INNER_LIMIT, f"{GROUPED}: the last axis in memory must be below {INNER_LIMIT}")


def _is_transposed(factor):
    return factor.stride()[-2:] == (1, factor.size(-2))


def _group_sizes(group_list, kind):
    is_list = group_list is not None and group_list.dtype == torch.int64 and group_list.dim() == 1
    require(is_list, f"{GROUPED}: group_list must be int64, with one dimension")
    require(0 < len(group_list) <= MAX_GROUPS, f"{GROUPED}: there must be 1 to {MAX_GROUPS} groups")
    require(kind == 0 or (kind == 1 and len(group_list) > 1), f"{GROUPED}: group_list_type is 0, or 1 for several")
    sizes = (group_list if kind else group_list.diff(prepend=group_list.new_zeros(1))).tolist()
    require(min(sizes) >= 0, f"{GROUPED}: no group may have a negative size")
    return sizes


def moe_token_permute(tokens, indices, num_out_tokens=None, padded_mode=False):
    _check_rows(PERMUTE, tokens, padded_mode)
    require(indices.dtype in (torch.int32, torch.int64), f"{PERMUTE}: indices must be int32 or int64")
    require(indices.dim() in (1, 2) and len(indices) == len(tokens), f"{PERMUTE}: indices must be [tokens, topK]")
    top_k = indices.size(1) if indices.dim() == 2 else 1
    require(top_k <= MAX_TOP_K, f"{PERMUTE}: topK must be at most {MAX_TOP_K}")
    require(indices.numel() < INDEX_LIMIT, f"{PERMUTE}: there must be fewer than {INDEX_LIMIT} indices")
    torch._assert_async(((indices >= 0) & (indices < INDEX_LIMIT)).all(), f"{PERMUTE}: an index is out of range")
    # As documented, permuted[sorted_indices[i]] is tokens[i // topK].
    sorted_indices = indices.flatten().argsort(stable=True).argsort()
    repeated = tokens.float().repeat_interleave(top_k, 0)
    permuted = torch.zeros_like(repeated).index_copy(0, sorted_indices, repeated)
    return permuted[: num_out_tokens or None].to(tokens.dtype), sorted_indices.int()


def moe_token_unpermute(permuted_tokens, sorted_indices, probs=None, padded_mode=False, restore_shape=None):
    _check_rows(UNPERMUTE, permuted_tokens, padded_mode)
    require(restore_shape is None, f"{UNPERMUTE}: restore_shape is not supported")
    fits = sorted_indices.dtype == torch.int32 and sorted_indices.shape == permuted_tokens.shape[:1]
    require(fits, f"{UNPERMUTE}: sorted_indices must be int32, with one for each row")
    is_permutation = sorted_indices.sort().values == torch.arange(len(sorted_indices), device=sorted_indices.device)
    torch._assert_async(is_permutation.all(), f"{UNPERMUTE}: sorted_indices must name each row once")
    rows = permuted_tokens[sorted_indices.long()]
    if probs is None:
        return rows
    require_one_float_dtype(UNPERMUTE, probs)
    require(probs.dim() == 2 and probs.numel() == len(rows), f"{UNPERMUTE}: probs must be [tokens, topK]")
    require(probs.size(1) <= MAX_TOP_K, f"{UNPERMUTE}: topK must be at most {MAX_TOP_K}")
    return torch.einsum("tkh,tk->th", rows.float().unflatten(0, probs.shape), probs.float()).to(rows.dtype)


def _check_rows(name, rows, padded_mode):
    require_second_generation(name)
    require_one_float_dtype(name, rows)
    require(rows.dim() == 2, f"{name}: the tokens must be 2-dimensional")
    require(not padded_mode, f"{name}: padded_mode is not supported")
