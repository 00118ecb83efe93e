# The shape of Qwen3 8B, on 1 trillion tokens, laid out for 8 servers of 8 NPUs with 64 GB each.
# Not run on Ascend hardware. Give the corpus and its tokenizer: data.train=PREFIX data.tokenizer=Qwen/Qwen3-8B-Base.
task: lm
model:
  family: qwen3
  config:
    hidden_size: 4096
    num_hidden_layers: 36
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    intermediate_size: 12288
    vocab_size: 151936
    max_position_embeddings: 32768
    rope_theta: 1000000.0
    rms_norm_eps: 1e-6
    tie_word_embeddings: false
  init: normal
  output_init: scaled_normal
  z_loss: 1e-4
data: {seq_len: 4096, document_mask: true}
cluster: {device: npu, workers: 64}
engine: {name: fsdp, shard_over: node, precision: bf16, activation_checkpointing: true}
train: {steps: 240000, batch_size: 1024, micro_batch_size: 4}
optimizer: {name: adamw, lr: 3e-4, betas: [0.9, 0.95], weight_decay: 0.1}
schedule: {name: cosine, warmup_steps: 2000, min_lr_ratio: 0.1}
eval: {every: 1000}
checkpoint: {every: 1000}
