# The shape of Llama 2 7B, on 2 trillion tokens, laid out for 8 servers of 8 NPUs with 64 GB each.
# Give the corpus and a tokenizer of at most 32,000 tokens: data.train=PREFIX data.tokenizer=tokenizer.json.
task: lm
model:
  family: llama
  config:
    hidden_size: 4096
    num_hidden_layers: 32
    num_attention_heads: 32
    intermediate_size: 11008
    vocab_size: 32000
    rms_norm_eps: 1e-5
    tie_word_embeddings: false
  init: normal
  output_init: scaled_normal
data: {seq_len: 4096}
cluster: {device: npu, workers: 64}
engine: {name: fsdp, shard_over: node, precision: bf16, activation_checkpointing: true}
train: {steps: 480000, batch_size: 1024, micro_batch_size: 4}
optimizer: {name: adamw, lr: 3e-4, betas: [0.9, 0.95], eps: 1e-5, weight_decay: 0.1}
schedule: {name: cosine, warmup_steps: 2000, min_lr_ratio: 0.1}
eval: {every: 1000}
checkpoint: {every: 1000}
