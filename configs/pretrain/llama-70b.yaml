# The shape of Llama 3 70B, on 1 trillion tokens, laid out for 32 servers of 8 NPUs with 64 GB each.
# Planned, and not run on any hardware. Give the corpus and its tokenizer: data.train=PREFIX data.tokenizer=NAME.
task: lm
model:
  family: llama
  config:
    hidden_size: 8192
    num_hidden_layers: 80
    num_attention_heads: 64
    num_key_value_heads: 8
    intermediate_size: 28672
    vocab_size: 128256
    max_position_embeddings: 8192
    rope_theta: 500000.0
    rms_norm_eps: 1e-5
    tie_word_embeddings: false
  init: normal
  output_init: scaled_normal
  z_loss: 1e-4
data: {seq_len: 8192, document_mask: true}
cluster: {device: npu, workers: 256}
engine: {name: fsdp, tensor_parallel: 4, context_parallel: 2, pipeline_parallel: 8, shard_over: node, precision: bf16}
train: {steps: 240000, batch_size: 512, micro_batch_size: 1}
optimizer: {name: adamw, lr: 1.5e-4, betas: [0.9, 0.95], weight_decay: 0.1}
schedule: {name: cosine, warmup_steps: 2000, min_lr_ratio: 0.1}
eval: {every: 1000}
checkpoint: {every: 500}
