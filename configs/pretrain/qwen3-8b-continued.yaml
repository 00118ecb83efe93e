# Qwen3 8B's published base model, trained on for 10 billion tokens, laid out for 8 servers of 8 NPUs with 64 GB each.
# Not run on Ascend hardware. Give the corpus: data.train=PREFIX. The model brings its tokenizer.
task: lm
data: {seq_len: 4096, document_mask: true}
cluster: {device: npu, workers: 64}
engine: {name: fsdp, shard_over: node, precision: bf16, activation_checkpointing: true}
train: {init_from: Qwen/Qwen3-8B-Base, steps: 2400, batch_size: 1024, micro_batch_size: 4}
optimizer: {name: adamw, lr: 3e-5, betas: [0.9, 0.95], weight_decay: 0.1}
schedule: {name: cosine, warmup_steps: 100, min_lr_ratio: 0.1}
eval: {every: 200}
checkpoint: {every: 200}
