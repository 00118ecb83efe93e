# Pythia 6.9B, in bf16, laid out for 8 servers of 8 NPUs with 64 GB each.
# Give the corpus and its tokenizer: data.train=PREFIX data.tokenizer=EleutherAI/pythia-70m.
task: lm
model:
  family: gpt_neox
  config:
    hidden_size: 4096
    num_hidden_layers: 32
    num_attention_heads: 32
    vocab_size: 50432
    rotary_pct: 0.25
    use_parallel_residual: true
    hidden_act: gelu_pytorch_tanh
    tie_word_embeddings: false
  init: normal
  output_init: scaled_normal
data: {seq_len: 2048}
cluster: {device: npu, workers: 64}
engine: {name: deepspeed, zero_stage: 2, precision: bf16, activation_checkpointing: true}
train: {steps: 143000, batch_size: 1024, micro_batch_size: 8}
optimizer: {name: adamw, lr: 1.2e-4, betas: [0.9, 0.95], weight_decay: 0.1}
schedule: {name: cosine, warmup_steps: 1430, min_lr_ratio: 0.1}
eval: {every: 1000}
checkpoint: {every: 1000}
