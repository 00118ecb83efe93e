# The model and optimizer of shakespeare.yaml, for long enough to learn to spell.
task: lm
model:
  family: llama
  config:
    hidden_size: 128
    num_hidden_layers: 3
    num_attention_heads: 2
    intermediate_size: 328
    initializer_range: 0.06
    tie_word_embeddings: true
data: {train: "builtin://python-docs", tokenizer: bytes, seq_len: 64}
train: {steps: 400, batch_size: 12}
optimizer: {name: muon, lr: 1.6e-2, momentum: 0.75, weight_decay: 0.1, betas: [0.9, 0.99]}
schedule: {name: linear, warmup_steps: 10}
eval: {every: 200}
checkpoint: {every: 200}
