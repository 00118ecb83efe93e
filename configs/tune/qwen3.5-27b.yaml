# Tunes Qwen3.5-27B on conversations, in full, laid out for 8 servers of 8 NPUs with 64 GB each.
# Planned, and not run on any hardware. Give the model and the data: train.init_from=Qwen/Qwen3.5-27B data.train=chats.jsonl.
# The sizes repeat that model's, so that `raynpu plan` needs no download.
task: lm
model:
  family: qwen3_5_text
  config:
    hidden_size: 5120
    num_hidden_layers: 64
    num_attention_heads: 24
    num_key_value_heads: 4
    head_dim: 256
    linear_num_key_heads: 16
    linear_num_value_heads: 48
    intermediate_size: 17408
    vocab_size: 248320
data: {format: chat, seq_len: 8192}
cluster: {device: npu, workers: 64}
engine: {name: fsdp, precision: bf16, activation_checkpointing: true}
train: {steps: 1000, batch_size: 64, micro_batch_size: 1}
optimizer: {name: adamw, lr: 1e-5, weight_decay: 0}
schedule: {name: cosine, warmup_steps: 30, min_lr_ratio: 0.1}
eval: {every: 100}
checkpoint: {every: 200}
