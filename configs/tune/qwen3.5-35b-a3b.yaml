# Tunes Qwen3.5-35B-A3B on conversations, in full, laid out for 8 servers of 8 NPUs with 64 GB each.
# Planned, and not run on any hardware. Give the model and the data: train.init_from=Qwen/Qwen3.5-35B-A3B data.train=chats.jsonl.
# The sizes repeat that model's, so that `raynpu plan` needs no download.
task: lm
model:
  family: qwen3_5_moe_text
  config:
    hidden_size: 2048
    num_hidden_layers: 40
    num_attention_heads: 16
    num_key_value_heads: 2
    head_dim: 256
    linear_num_key_heads: 16
    linear_num_value_heads: 32
    num_experts: 256
    num_experts_per_tok: 8
    moe_intermediate_size: 512
    shared_expert_intermediate_size: 512
    vocab_size: 248320
data: {format: chat, seq_len: 8192}
cluster: {device: npu, workers: 64}
engine: {name: fsdp, expert_parallel: 8, precision: bf16, activation_checkpointing: true}
train: {steps: 1000, batch_size: 64, micro_batch_size: 1}
optimizer: {name: adamw, lr: 1e-5, weight_decay: 0}
schedule: {name: cosine, warmup_steps: 30, min_lr_ratio: 0.1}
eval: {every: 100}
checkpoint: {every: 200}
