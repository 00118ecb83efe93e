"""The fused operators' backward operators. Each keeps and reads what op-plugin's `derivatives.yaml` says."""

import torch

from . import attention, elementwise, experts
from .dispatch import define, differentiate, gradients_of

_ATTENTION_OPTIONS = (
    *("head_num", "input_layout", "atten_mask", "keep_prob", "pre_tockens", "next_tockens"),
    *("actual_seq_qlen", "actual_seq_kvlen", "sparse_mode"),
)


def _define(forward, schema, reference, like):
    """The results are shaped `like` the arguments at those places."""

    def shapes(*args, **_):
        results = tuple(
            None if place is None or args[place] is None else torch.empty_like(args[place]) for place in like
        )
        return results if len(results) > 1 else results[0]

    return define(schema, reference, like if callable(like) else shapes, fault=f"{forward}:backward")


def _rms_norm(dy, input, gamma, rstd):
    normalized, scaled = input.float() * rstd, dy.float() * gamma.float()
    along = (scaled * normalized).mean(list(range(-gamma.dim(), 0)), keepdim=True)
    return (rstd * (scaled - normalized * along)).to(input.dtype), (dy.float() * normalized).sum_to_size(gamma.shape)


def _rotary_mul(grad, input, r1, r2, rotary_mode="half"):
    return gradients_of(lambda *leaves: elementwise.rotary_mul(*leaves, rotary_mode), grad, input, r1, r2)


def _swiglu(grad_output, input, dim=-1):
    return gradients_of(lambda leaf: elementwise.swiglu(leaf, dim), grad_output, input)[0]


def _geglu(grad_output, input, gelu, *options):
    return gradients_of(lambda leaf: elementwise.geglu(leaf, *options)[0], grad_output, input)[0]


def _cross_entropy(grad_loss, log_prob, target, weight=None, _=None, __=None, reduction="mean", ignore_index=-100):
    def loss(logits):
        options = {"reduction": reduction, "ignore_index": ignore_index}
        return torch.nn.functional.cross_entropy(logits, target, weight, **options).reshape(-1)

    return gradients_of(loss, grad_loss.float(), log_prob.float())[0].to(log_prob.dtype)


def _attention(query, key, value, dy, head_num, input_layout, *, scale_value=1.0, **options):
    for name in ("softmax_max", "softmax_sum", "attention_in"):
        del options[name]

    def attend(*leaves):
        return attention.attend(*leaves, head_num, input_layout, scale=scale_value, **options)[0]

    return *gradients_of(attend, dy, query, key, value), None, None


def _permute(grad, sorted_indices, tokens_size_0, tokens_dtype, num_topK):
    rows = torch.nn.functional.pad(grad.float(), (0, 0, 0, len(sorted_indices) - len(grad)))[sorted_indices.long()]
    return rows.view(tokens_size_0, num_topK, grad.size(1)).sum(1).to(tokens_dtype)


def _unpermute(permuted_tokens, grad, sorted_indices, probs=None):
    leaves = [permuted_tokens] if probs is None else [permuted_tokens, probs]
    found = gradients_of(lambda rows, *rest: experts.moe_token_unpermute(rows, sorted_indices, *rest), grad, *leaves)
    return found[0], None if probs is None else found[1]


def register(npu):
    """`npu` is `torch.ops.npu`, with the forward operators defined."""
    _register_elementwise(npu)
    _register_loss(npu)
    _register_attention(npu)
    _register_experts(npu)


def _register_elementwise(npu):
    rms_norm = _define(
        "npu_rms_norm",
        "npu_rms_norm_backward(Tensor dy, Tensor input, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)",
        _rms_norm,
        lambda dy, input, gamma, rstd: (torch.empty_like(input), torch.empty_like(gamma, dtype=torch.float32)),
    )
    differentiate(
        npu.npu_rms_norm,
        lambda inputs, outputs: {"input": inputs["input"], "gamma": inputs["gamma"], "rstd": outputs[1]},
        lambda upstream, **kept: dict(zip(("input", "gamma"), rms_norm(upstream, **kept), strict=True)),
    )
    rotary = _define(
        "npu_rotary_mul",
        "npu_rotary_mul_backward(Tensor grad, Tensor input, Tensor r1, Tensor r2, str rotary_mode='half') "
        "-> (Tensor, Tensor, Tensor)",
        _rotary_mul,
        like=(1, 2, 3),
    )
    differentiate(
        npu.npu_rotary_mul,
        lambda inputs, _: {name: inputs[name] for name in ("input", "r1", "r2", "rotary_mode")},
        lambda upstream, **kept: dict(zip(("input", "r1", "r2"), rotary(upstream, **kept), strict=True)),
    )
    swiglu = _define(
        "npu_swiglu", "npu_swiglu_backward(Tensor grad_output, Tensor input, int dim=-1) -> Tensor", _swiglu, like=(1,)
    )
    differentiate(
        npu.npu_swiglu, lambda inputs, _: inputs, lambda upstream, **kept: {"input": swiglu(upstream, **kept)}
    )
    geglu = _define(
        "npu_geglu",
        "npu_geglu_grad(Tensor grad_output, Tensor input, Tensor gelu, int dim=-1, int approximate=1, "
        "bool activate_left=False) -> Tensor",
        _geglu,
        like=(1,),
    )
    differentiate(
        npu.npu_geglu,
        lambda inputs, outputs: inputs | {"gelu": outputs[1]},
        lambda upstream, **kept: {"input": geglu(upstream, **kept)},
    )


def _register_loss(npu):
    backward = _define(
        "npu_cross_entropy_loss",
        "npu_cross_entropy_loss_backward(Tensor grad_loss, Tensor log_prob, Tensor target, Tensor? weight=None, "
        "Tensor? grad_zloss=None, Tensor? lse_for_zloss=None, str reduction='mean', int ignore_index=-100, "
        "float label_smoothing=0.0, float lse_square_scale_for_zloss=0.0) -> Tensor",
        _cross_entropy,
        like=(1,),
    )

    def saved(inputs, outputs):
        has_defaults = inputs["weight"] is None and inputs["ignore_index"] == -100
        if inputs["label_smoothing"] or (inputs["reduction"] == "mean" and not has_defaults):
            raise RuntimeError("npu_cross_entropy_loss: label_smoothing, and 'mean' with options, have no backward")
        kept = {name: inputs[name] for name in ("target", "weight", "reduction", "ignore_index")}
        return kept | {"log_prob": outputs[1]}

    differentiate(npu.npu_cross_entropy_loss, saved, lambda upstream, **kept: {"input": backward(upstream, **kept)})


def _register_attention(npu):
    backward = _define(
        "npu_fusion_attention",
        "npu_fusion_attention_grad(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, str input_layout, "
        "*, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, Tensor? softmax_max=None, "
        "Tensor? softmax_sum=None, Tensor? softmax_in=None, Tensor? attention_in=None, float scale_value=1., "
        "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, "
        "int seed=0, int offset=0, int numels=0, int[]? prefix=None, int[]? actual_seq_qlen=None, "
        "int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, "
        "str softmax_layout='', Tensor? sink=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
        _attention,
        like=(0, 1, 2, None, None),
    )

    def saved(inputs, outputs):
        kept = {name: inputs[name] for name in ("query", "key", "value", "pse", *_ATTENTION_OPTIONS)}
        of_outputs = dict(zip(("attention_in", "softmax_max", "softmax_sum"), outputs, strict=False))
        return kept | of_outputs | {"scale_value": inputs["scale"], "seed": outputs[4]}

    differentiate(
        npu.npu_fusion_attention,
        saved,
        lambda upstream, **kept: dict(zip(("query", "key", "value"), backward(dy=upstream, **kept), strict=False)),
    )


def _register_experts(npu):
    permute = _define(
        "npu_moe_token_permute",
        "npu_moe_token_permute_grad_v2(Tensor grad_permuted_tokens, Tensor sorted_indices, SymInt tokens_size_0, "
        "ScalarType tokens_dtype, SymInt num_topK, bool padded_mode=False) -> Tensor",
        _permute,
        lambda grad, sorted_indices, tokens, *_: grad.new_empty(tokens, grad.size(1)),
    )

    def saved(inputs, outputs):
        tokens, indices = inputs["tokens"], inputs["indices"]
        sizes = {"tokens_size_0": len(tokens), "num_topK": indices.size(1) if indices.dim() == 2 else 1}
        return sizes | {"sorted_indices": outputs[1], "tokens_dtype": tokens.dtype}

    differentiate(npu.npu_moe_token_permute, saved, lambda upstream, **kept: {"tokens": permute(upstream, **kept)})
    unpermute = _define(
        "npu_moe_token_unpermute",
        "npu_moe_token_unpermute_grad(Tensor permuted_tokens, Tensor grad_unpermuted_tokens, Tensor sorted_indices, "
        "Tensor? probs=None, bool padded_mode=False, int[]? restore_shape=None) -> (Tensor, Tensor)",
        _unpermute,
        lambda rows, grad, places, probs=None: (torch.empty_like(rows), probs if probs is None else probs.clone()),
    )
    differentiate(
        npu.npu_moe_token_unpermute,
        lambda inputs, _: {name: inputs[name] for name in ("permuted_tokens", "sorted_indices", "probs")},
        lambda upstream, **kept: dict(
            zip(("permuted_tokens", "probs"), unpermute(grad_unpermuted_tokens=upstream, **kept), strict=True)
        ),
    )
