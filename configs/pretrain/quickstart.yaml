# A small GPT that learns to spell in about a minute on two cores.
task: lm
model:
  family: gpt_neox
  config: {hidden_size: 128, num_hidden_layers: 3, num_attention_heads: 4, rotary_pct: 1.0}
data: {train: "builtin://python-docs", tokenizer: bytes, seq_len: 64}
train: {steps: 600, batch_size: 16}
optimizer: {name: adamw, lr: 3e-3}
schedule: {name: wsd, warmup_steps: 30}
eval: {every: 200}
checkpoint: {every: 200}
