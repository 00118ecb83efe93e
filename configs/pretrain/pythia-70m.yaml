# Pythia 70M, in bf16, laid out for one server of 8 NPUs with 64 GB each.
# Give the corpus and its tokenizer: data.train=PREFIX data.tokenizer=EleutherAI/pythia-70m.
task: lm
model:
  family: gpt_neox
  config:
    hidden_size: 512
    num_hidden_layers: 6
    num_attention_heads: 8
    vocab_size: 50304
    rotary_pct: 0.25
    use_parallel_residual: true
    hidden_act: gelu_pytorch_tanh
    tie_word_embeddings: false
  init: small_init
  output_init: wang_init
data: {seq_len: 2048}
cluster: {device: npu, workers: 8}
engine: {name: ddp, precision: bf16}
train: {steps: 143000, batch_size: 1024, micro_batch_size: 32}
optimizer: {name: adamw, lr: 1e-3, betas: [0.9, 0.95], weight_decay: 0.1}
schedule: {name: cosine, warmup_steps: 1430, min_lr_ratio: 0.1}
eval: {every: 1000}
checkpoint: {every: 1000}
