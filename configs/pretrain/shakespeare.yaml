# Tiny Shakespeare with the tokens of nanoGPT's CPU recipe, and three quarters of its size.
# Give the text with data.train=input.txt.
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
data: {tokenizer: bytes, seq_len: 64, split: "9,1,0"}
train: {steps: 2000, batch_size: 12}
optimizer: {name: muon, lr: 1.6e-2, momentum: 0.75, weight_decay: 0.1, betas: [0.9, 0.99]}
schedule: {name: linear, warmup_steps: 10}
eval: {every: 500}
checkpoint: {every: 500}
