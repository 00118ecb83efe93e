# The shape of Qwen3 32B at a context of 32,768, on 100 billion tokens, laid out for 8 servers of 8 NPUs with 64 GB each.
# Planned, and not run on any hardware. Give the corpus and its tokenizer: data.train=PREFIX data.tokenizer=Qwen/Qwen3-32B.
task: lm
model:
  family: qwen3
  config:
    hidden_size: 5120
    num_hidden_layers: 64
    num_attention_heads: 64
    num_key_value_heads: 8
    head_dim: 128
    intermediate_size: 25600
    vocab_size: 151936
    max_position_embeddings: 32768
    rope_theta: 1000000.0
    rms_norm_eps: 1e-6
    tie_word_embeddings: false
  init: normal
  output_init: scaled_normal
  z_loss: 1e-4
data: {seq_len: 32768, document_mask: true}
cluster: {device: npu, workers: 64}
engine: {name: fsdp, tensor_parallel: 4, context_parallel: 4, precision: bf16, activation_checkpointing: 0.0625}
train: {steps: 24000, batch_size: 128, micro_batch_size: 1}
optimizer: {name: adamw, lr: 1.5e-4, betas: [0.9, 0.95], weight_decay: 0.1}
schedule: {name: cosine, warmup_steps: 2000, min_lr_ratio: 0.1}
eval: {every: 1000}
checkpoint: {every: 500}
