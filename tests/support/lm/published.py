"""Tiny checkpoints in the forms in which today's models are published, made with transformers alone."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.lm.chats import PLAIN, turns, write_lines
from tests.support.lm.tiny import save_tokenizer, tiny_config

VOCABULARY = 320
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 4}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_PATCHES = _TOWER | {"image_size": 16, "patch_size": 4}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 24, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
_QWEN = {"vision_config": _QWEN_TOWER | {"patch_size": 2, "num_position_embeddings": 16}}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"]}
# Each wrapper's text family, that family's settings, and its own.
WRAPPERS = {
    "qwen3_5": ("qwen3_5_text", HYBRID | {"tie_word_embeddings": True}, _QWEN | {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", HYBRID, _QWEN),
    "gemma3": ("gemma3_text", _WINDOWS, {"vision_config": _PATCHES, "mm_tokens_per_image": 4}),
    "gemma4": (
        "gemma4_text",
        _WINDOWS | {"vocab_size_per_layer_input": VOCABULARY},
        {"vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}},
    ),
    "llama4": (
        "llama4_text",
        {"attention_chunk_size": 8, "no_rope_layer_interval": 2},
        {"vision_config": _PATCHES | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}},
    ),
    "mistral3": ("mistral", {}, {"vision_config": _PATCHES | {"model_type": "pixtral"}, "tie_word_embeddings": False}),
}
CHATS = [
    turns(("user", "Order " * (1 + n % 3) + f"{n}?"), ("assistant", f"{n * 13} yuan" * (1 + n % 2))) for n in range(6)
]


def save_published(folder, family, text=None, **changes):
    """Saves a wrapper or a plain model in bf16 with a tokenizer. `text` holds changes of a wrapper's text config."""
    torch.manual_seed(0)
    if family in WRAPPERS:
        text_family, settings, own = WRAPPERS[family]
        text_config = tiny_config(text_family, vocab_size=VOCABULARY, **settings | (text or {}))
        config = transformers.CONFIG_MAPPING[family](text_config=text_config.to_dict(), **own | changes)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, vocab_size=VOCABULARY, **changes))
    for parameter in model.parameters():
        # Norms and biases start at values that would hide a mistake.
        parameter.data = parameter + 0.1 * torch.randn_like(parameter)
    model.to(torch.bfloat16).save_pretrained(folder)
    save_tokenizer(folder, chat_template=PLAIN)
    if family in WRAPPERS:
        (folder / "preprocessor_config.json").write_text('{"do_resize":   false}')
    return folder


def stored_tensors(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def edit_tensors(folder, changes):
    """A value of None removes its key."""
    tensors = {key: tensor.clone() for key, tensor in (stored_tensors(folder) | changes).items() if tensor is not None}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def load_as_published(folder, like=None, **options):
    """Loads a folder in fp32 with the class that `like` names, and fails if a weight is missing."""
    (name,) = json.loads(((like or folder) / "config.json").read_text())["architectures"]
    model, report = getattr(transformers, name).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model


def loss_of_chats_alone(model, folder):
    """The mean loss of the answers in `CHATS`, from one call of plain transformers for each conversation."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    losses = []
    for chat in CHATS:
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False)
        tokens = torch.tensor(tokenizer.apply_chat_template(chat, return_dict=False))
        assert tokens[: len(prompt)].tolist() == prompt
        logits = model(input_ids=tokens[None, :-1], use_cache=False).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")[len(prompt) - 1 :])
    return torch.cat(losses).mean()


def chat_tuning(source, rate=0.1):
    """A config layer for one step of SGD on all of `CHATS`, which also scores them."""
    path = write_lines(source.parent / "chats.jsonl", [{"messages": chat} for chat in CHATS])
    return {
        "train": {"init_from": str(source), "epochs": 1, "grad_clip": None},
        "data": {"format": "chat", "train": path, "val": path, "seq_len": 64},
        "optimizer": {"name": "sgd", "lr": rate},
        "schedule": {"name": "constant", "warmup_steps": 0},
    }
