"""A packed batch gives what its documents give alone in plain transformers, or the model is refused."""

import copy
import json
import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

from benchmarks.document_masks import peak_bytes
from raynpu import InputError
from raynpu.kernels.interface import Kernels
from raynpu.kernels.selection import cpu_kernels
from raynpu.models.causal_lm.checks import isolation
from raynpu.models.causal_lm.fused.attention import DOCUMENTS, Documents, attend
from raynpu.tasks.lm.task import LanguageModelTask
from tests import emulator
from tests.support.lm.packed import (
    TUNED,
    difference_from_documents_alone,
    logits_alone,
    masked,
    packed_batch,
    task_of,
)
from tests.support.lm.tiny import tiny_config
from tests.support.runs import ROOT, with_kernels


@pytest.mark.parametrize("way", ["tuned", "recomputed", "without fused_ops"])
@pytest.mark.parametrize("family", [*TUNED, "olmo2", "opt"])
def test_loss_and_gradients_are_those_of_the_documents_alone(family, way):
    fields = {"dropout": 0, "init_std": 0.1, "initializer_range": None} if family == "opt" else {}
    layers = masked(family, fields)
    layers[1]["model"]["config"] = {key: v for key, v in layers[1]["model"]["config"].items() if v is not None}
    task = task_of(*layers, {"engine.activation_checkpointing": way == "recomputed"})
    task.model_spec.check_model()
    kernels = None if way == "without fused_ops" else cpu_kernels("fp32")
    assert difference_from_documents_alone(task, kernels)[0] < 1e-5


@pytest.mark.slow
@pytest.mark.thorough
def test_the_same_holds_with_the_fused_operators_on_the_emulated_npu():
    command = [sys.executable, "-m", "tests.support.lm.packed"]
    printed = subprocess.check_output(command, env=os.environ | emulator.environment(), cwd=ROOT)
    found = json.loads(printed.splitlines()[-1])
    like_llama = ["rms_norm", "rotary_mul", "swiglu"]
    others = {"gemma3_text": ["rms_norm", "rotary_mul", "geglu"], "gpt_neox": ["rotary_mul", "gelu"], "gpt2": []}
    for family in [*TUNED, "qwen3_5_text"]:
        difference, operators = found[family]
        expected = ["cross_entropy_loss", "fusion_attention", *others.get(family, like_llama)]
        expected += [name + ("_grad" if name in ("fusion_attention", "geglu") else "_backward") for name in expected]
        # torch_npu's own `Module.to` calls this one.
        expected.append("format_cast")
        assert difference < 1e-5 and operators == sorted(f"npu::npu_{name}" for name in expected), family


@pytest.mark.parametrize(
    ("family", "fields", "is_packed"),
    [
        ("llama", {}, True),
        ("mistral", {"sliding_window": 64}, True),
        ("mistral", {"sliding_window": 64}, False),
        ("llama", {"attention_dropout": 0.1}, True),
    ],
    ids=["documents", "documents and a window", "a window", "documents and dropout"],
)
def test_memory_grows_with_the_context_and_not_its_square(family, fields, is_packed):
    short, long = (peak_bytes(family, fields, tokens, is_packed) for tokens in (512, 2048))
    assert long < 4.5 * short


def test_the_measure_of_memory_sees_a_dense_mask():
    short, long = (peak_bytes("llama", {}, tokens, True, fused_ops=False) for tokens in (512, 2048))
    assert long > 6 * short


def test_a_packed_pass_reads_no_value_from_the_device():
    task = task_of(*masked("qwen3"), "model.z_loss=0.01")
    model = task.build_model()
    batch = packed_batch(task)
    with with_kernels(task, model, Kernels()), torch.profiler.profile() as profile, task.forward_context(model, batch):
        sum(task.loss(model, batch).values()).backward()
    operators = {event.name for event in profile.events()}
    assert "aten::scaled_dot_product_attention" in operators
    assert not operators & {"aten::_local_scalar_dense", "aten::nonzero", "aten::equal"}


@pytest.mark.thorough
def test_a_compiled_model_takes_other_documents_without_compiling_again():
    graphs = []
    torch.compiler.reset()
    task = task_of(*masked("qwen3"))
    model = task.build_model()
    reference = copy.deepcopy(model)
    counts = []
    with with_kernels(task, model, Kernels()):
        task.model_spec.compile(model, lambda graph, _: graphs.append(graph) or graph.forward)
        for starts in ([[0, 5], [0]], [[0, 1, 2], [0, 7, 9]], [[0], [0]]):
            batch = packed_batch(task, starts)
            with task.forward_context(model, batch):
                logits = model(input_ids=batch["inputs"]).logits
            logits.sum().backward()
            torch.testing.assert_close(logits.flatten(0, 1), logits_alone(reference, batch), rtol=0, atol=1e-5)
            counts.append(len(graphs))
    assert counts == counts[:1] * 3
    assert any("silu" in graph.code for graph in graphs), "the layers are not compiled"


def test_recomputed_layers_with_a_window_are_compiled():
    graphs = []
    torch.compiler.reset()
    task = task_of(*masked("mistral"))
    model = task.build_model()
    tokens = torch.arange(32).view(2, 16)
    expected = model(tokens).logits
    task.model_spec.checkpoint_activations(model)
    with with_kernels(task, model, Kernels()):
        task.model_spec.compile(model, lambda graph, _: graphs.append(graph) or graph.forward)
        torch.testing.assert_close(model(tokens, use_cache=False).logits, expected)
    assert any("silu" in graph.print_readable(print_output=False) for graph in graphs)


ONES = torch.ones(3, 16, dtype=torch.long)
CALLS = {
    "the default cache": lambda model, tokens: model(input_ids=tokens).logits,
    "a mask of ones": lambda model, tokens: model(input_ids=tokens, attention_mask=ONES, use_cache=True).logits,
    "by position": lambda model, tokens: model(tokens, ONES).logits,
    "the body": lambda model, tokens: model.lm_head(model.model(inputs_embeds=model.model.embed_tokens(tokens))[0]),
    "another keyword": lambda model, tokens: model(tokens, output_attentions=False).logits,
}


@pytest.mark.parametrize("call", CALLS)
def test_the_users_own_call_is_isolated(call):
    task = task_of(*masked("qwen3"))
    model = task.build_model()
    batch = packed_batch(task)
    expected = logits_alone(model, batch)
    with with_kernels(task, model, Kernels()):
        with task.forward_context(model, packed_batch(task, [[0]])), task.forward_context(model, batch):
            torch.testing.assert_close(CALLS[call](model, batch["inputs"]).flatten(0, 1), expected, rtol=0, atol=1e-5)
        assert not torch.allclose(CALLS[call](model, batch["inputs"]).flatten(0, 1), expected, atol=1e-2)


@pytest.mark.parametrize(
    ("keywords", "said"),
    [
        ({"attention_mask": ONES.tril()}, "an attention_mask of its own"),
        ({"position_ids": ONES.cumsum(1)}, "other position_ids"),
        ({"cache": DynamicCache()}, "a cache"),
        ({"input_ids": ONES[:, :8]}, r"tokens of the shape \[3, 8\]"),
    ],
)
def test_a_call_that_cannot_be_isolated_is_refused(keywords, said):
    task = task_of(*masked("llama"))
    model = task.build_model()
    batch = packed_batch(task)
    with pytest.raises(InputError, match=said), task.forward_context(model, batch):
        model(**{"input_ids": batch["inputs"]} | keywords)


def test_attention_honours_dropout_and_an_option_that_no_kernel_has():
    torch.manual_seed(0)
    layer = torch.nn.Module()
    inputs = torch.randn(3, 1, 2, 6, 4)
    bias = torch.randn(1, 2, 6, 6)
    options = {DOCUMENTS: Documents((2, 6)), "sliding_window": 3}
    seen = torch.block_diag(torch.ones(2, 2), torch.ones(4, 4)).tril().triu(-2).bool()
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs, bias.masked_fill(~seen, -torch.inf))
    torch.testing.assert_close(attend(layer, *inputs, None, position_bias=bias, **options)[0], expected.transpose(1, 2))
    assert not attend(layer, *inputs, None, dropout=1.0, **options)[0].any()


def check(family, longest=None, **changes):
    """Runs the driver's isolation check on a family's tiny model."""
    model = AutoModelForCausalLM.from_config(tiny_config(family, **changes)).eval()

    def restore(weights):
        for name, parameter in model.named_parameters():
            parameter.data = weights[name]
        return model

    isolation.check_isolation(model, isolation.packing_fault(model, restore, 256), longest)


LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}


@pytest.mark.parametrize("largest_stand_in", [1 << 28, 100], ids=["small", "large"])
def test_a_family_whose_documents_would_meet_is_refused(monkeypatch, largest_stand_in):
    monkeypatch.setattr(isolation, "_LARGEST_STAND_IN", largest_stand_in)
    for family in ("mamba2", "lfm2_moe", "olmo_hybrid", "rwkv", "bloom", "mpt", "roberta"):
        with pytest.raises(InputError, match=f"this {family} model cannot"):
            check(family)
    check("olmo2")
    check("qwen3_moe")


def test_longrope_is_refused_where_one_document_would_turn_the_others():
    rope = {"rope_parameters": LONGROPE | {"original_max_position_embeddings": 32, "factor": 2.0}}
    check("llama", 32, **rope)
    with pytest.raises(InputError, match="above 32, longrope"):
        check("llama", 33, **rope)


class OwnAttention(torch.nn.Module):
    def __init__(self, heeds_the_mask):
        super().__init__()
        self.heeds_the_mask = heeds_the_mask

    def forward(self, hidden_states, attention_mask=None, **_):
        mask = attention_mask if self.heeds_the_mask else None
        heads = [hidden_states[:, None]] * 3
        return torch.nn.functional.scaled_dot_product_attention(*heads, mask, is_causal=mask is None)[:, 0], None


def changed(change, *layers):
    class Changed(LanguageModelTask):
        def build_model(self):
            model = super().build_model()
            return change(model) or model

    return task_of(*masked("mistral"), *layers, task_class=Changed)


def with_own_attention(heeds_the_mask):
    return lambda model: setattr(model.model.layers[1], "self_attn", OwnAttention(heeds_the_mask))


def with_a_token_shift(model):
    model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, output: output.cumsum(1))


def test_a_changed_model_is_tried():
    too_large_to_build = {"model.config": {"hidden_size": 512, "num_hidden_layers": 8}}
    for change in (with_own_attention(False), with_a_token_shift):
        with pytest.raises(InputError, match="other outputs after another one"):
            changed(change, too_large_to_build).model_spec.check_model()
    with pytest.raises(InputError, match="a model of transformers only"):
        changed(lambda model: torch.nn.Embedding(256, 256)).model_spec.check_model()
    task = changed(with_own_attention(True))
    task.model_spec.check_model()
    assert difference_from_documents_alone(task, cpu_kernels("fp32"))[0] < 1e-5
