# Qwen3 0.6B's published base model, trained on for 10 billion tokens, laid out for one server of 8 NPUs with 64 GB each.
# Not run on Ascend hardware. Give the corpus: data.train=PREFIX. The model brings its tokenizer.
task: lm
data: {seq_len: 4096, document_mask: true}
cluster: {device: npu, workers: 8}
engine: {name: deepspeed, zero_stage: 1, precision: bf16}
train: {init_from: Qwen/Qwen3-0.6B-Base, steps: 9600, batch_size: 256, micro_batch_size: 2}
optimizer: {name: adamw, lr: 6e-5, betas: [0.9, 0.95], weight_decay: 0.1}
schedule: {name: cosine, warmup_steps: 100, min_lr_ratio: 0.1}
eval: {every: 200}
checkpoint: {every: 200}
