# The shape of Qwen3-30B-A3B, on 100 billion tokens, laid out for 2 servers of 8 NPUs with 64 GB each.
# Planned, and not run on any hardware. Give the corpus and its tokenizer: data.train=PREFIX data.tokenizer=Qwen/Qwen3-30B-A3B-Base.
task: lm
model:
  family: qwen3_moe
  config:
    hidden_size: 2048
    num_hidden_layers: 48
    num_attention_heads: 32
    num_key_value_heads: 4
    head_dim: 128
    intermediate_size: 6144
    num_experts: 128
    num_experts_per_tok: 8
    moe_intermediate_size: 768
    norm_topk_prob: true
    router_aux_loss_coef: 0.001
    vocab_size: 151936
    max_position_embeddings: 32768
    rope_theta: 1000000.0
    rms_norm_eps: 1e-6
    tie_word_embeddings: false
  z_loss: 1e-4
data: {seq_len: 4096, document_mask: true}
cluster: {device: npu, workers: 16}
engine: {name: fsdp, tensor_parallel: 2, expert_parallel: 4, pipeline_parallel: 4, precision: bf16}
train: {steps: 48000, batch_size: 512, micro_batch_size: 1}
optimizer: {name: adamw, lr: 3e-4, betas: [0.9, 0.95], weight_decay: 0.1}
schedule: {name: cosine, warmup_steps: 2000, min_lr_ratio: 0.1}
eval: {every: 1000}
checkpoint: {every: 500}
