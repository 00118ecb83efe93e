"""Tiny models of any causal family, and tokenizers, made with transformers alone."""

import dataclasses
import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
TEXT = "".join(
    f"Order {1990 + n * 7 % 37} of the day cost {n * 13 % 50 * 100} yuan, and it's paid.\n" for n in range(200)
)

# A field of one of these names gets that value, in whichever family has it.
_SIZES = {
    256: "vocab_size vocab_size_per_layer_input",
    64: "max_position_embeddings n_positions max_seq_len max_target_positions context_length",
    48: "intermediate_size ffn_dim ffn_hidden_size n_inner d_ff d_inner dff decoder_ffn_dim encoder_ffn_dim "
    "intermediate_size_mlp dense_intermediate_size shared_intermediate_size",
    32: "hidden_size d_model n_embd emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "attention_hidden_size input_embedding_size output_embedding_size",
    16: "head_dim kv_channels d_head moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank v_head_dim linear_key_head_dim "
    "linear_value_head_dim linear_head_dim index_head_dim global_head_dim hidden_size_per_layer_input",
    8: "qk_nope_head_dim qk_rope_head_dim rotary_dim state_size mamba_d_state ssm_state_size chunk_size "
    "mamba_chunk_size laurel_rank",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num sliding_window",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers "
    "num_encoder_layers num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads "
    "decoder_attention_heads encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads "
    "num_experts_per_tok moe_k moe_topk linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads",
    1: "n_group topk_group n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
}
_BY_NAME = {name: size for size, names in _SIZES.items() for name in names.split()}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16}
_PART = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
_BYTES = _PART | {"vocab_size": 256, "hidden_size_global": 32}
_INKLING = {"unpadded_vocab_size": 256, "swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_head_dim": 16}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
# What those sizes leave too large or at odds, and what puts each kind of layer into a hybrid.
_OWN = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64, "patcher_config": _PART, "global_config": _PART}
    | {"encoder_config": _BYTES, "decoder_config": _BYTES},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}}
    | {"layer_types": ["full_attention"] * 2},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 48},
    },
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "git": {"vision_config": _PART | {"image_size": 16}},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "inkling2_loop_text": _INKLING
    | {"loop_layer_index_start": 1, "loop_layer_index_end": 2, "n_layers_per_attn_res_block": 1},
    "inkling2_text": _INKLING,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 24},
    "nemotron_h": {"mamba_num_heads": 4, "mamba_head_dim": 16},
    "phi4_multimodal": {"vision_config": _PART | {"image_size": 28, "crop_size": 28}}
    | {
        "audio_config": {"hidden_size": 32, "intermediate_size": 48, "num_blocks": 1, "num_attention_heads": 2}
        | dict.fromkeys(("ext_pw_out_channel", "depthwise_separable_out_channel", "nemo_conv_channels"), 32)
    },
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"attn_layers": ["local", "local"], "axial_pos_shape": [4, 4], "axial_pos_embds_dim": [16, 16]}
    | {"local_attn_chunk_length": 8, "max_position_embeddings": 16},
    "roc_bert": {"shape_vocab_size": 8, "pronunciation_vocab_size": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "attention_hidden_size": 64, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(family, **changes):
    config_class = transformers.CONFIG_MAPPING[family]
    values = {}
    for field in dataclasses.fields(config_class):
        name = field.name
        default = field.default
        if name in _BY_NAME and not (default is None and name in ("sliding_window", "q_lora_rank")):
            values[name] = _BY_NAME[name]
        elif name.endswith("_token_id") and default is not None:
            values[name] = min(default, 255) if isinstance(default, int) else 2
        elif isinstance(default, float) and any(part in name for part in ("drop", "jitter")):
            values[name] = 0.0
        elif name in ("is_decoder", "causal"):
            values[name] = name == "causal" or not family.startswith("gpt_neox")
        elif name in ("initializer_range", "init_std"):
            # Large enough for every part of the model to show in its logits.
            values[name] = 0.1
    return config_class(**values | _OWN.get(family, {}) | changes)


def save_model(folder, family, **changes):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, **changes))
    model.save_pretrained(folder)
    return model.eval()


def bpe(template=None, size=300):
    """Its special tokens are 0, 1 and 2. `template` says which of them go around a text, as in "<s> $A"."""
    made = Tokenizer(models.BPE())
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    options = {"special_tokens": ["<pad>", "<s>", "</s>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    made.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=size, show_progress=False, **options))
    if template:
        made.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    return made


def save_tokenizer(folder, template=None, **settings):
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=bpe(template), **special, **settings).save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


def edit_json(path, **changes):
    """A value of ... removes its key."""
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: value for name, value in values.items() if value is not ...}))
