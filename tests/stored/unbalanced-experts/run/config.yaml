version: 1
task: lm
run:
  name: run
  storage: /shared/team/unbalanced-experts
  seed: 0
cluster:
  launcher: local
  address: null
  device: cpu
  workers: 1
  wait_timeout_s: 1800.0
  resize_every_s: 60.0
  rank_table: null
  peak_tflops: null
  device_memory_gb: null
npu:
  jit_compile: false
  fused_ops: true
engine:
  name: ddp
  zero_stage: 2
  offload_optimizer: false
  offload_parameters: false
  shard_over: all
  tensor_parallel: 1
  precision: auto
  deepspeed_config: null
  activation_checkpointing: false
  compile: false
  deterministic: false
  loss_scale: dynamic
  initial_loss_scale: 65536.0
  min_loss_scale: 1.0
  loss_scale_window: 1000
  loss_scale_hysteresis: 1
train:
  steps: 4
  epochs: null
  batch_size: 4
  micro_batch_size: null
  grad_clip: 1.0
  init_from: null
  ema_decay: null
  loader_workers: 0
optimizer:
  lr: 0.01
  weight_decay: 0.1
  name: adamw
  betas:
  - 0.9
  - 0.95
  eps: 1e-08
  bias_correction: true
schedule:
  warmup_steps: 0
  warmup_epochs: null
  warmup_shape: linear
  warmup_start: 0.0
  name: constant
eval:
  enabled: true
  every: 500
  every_epochs: null
  split: val
  max_samples: null
  benchmark: null
  stride: null
  scales:
  - 1.0
  flip: false
  window: null
checkpoint:
  every: 500
  every_epochs: null
  every_minutes: null
  at: []
  keep: 3
  background: true
log:
  every: 1
  tensorboard: false
mlflow:
  enabled: false
  uri: null
  experiment: raynpu
  parent_run_id: null
  flush_timeout_s: 30.0
recovery:
  max_failures: 3
  hang_timeout_s: auto
  slow_phase_timeout_s: 1800.0
  stop_timeout_s: 300.0
  max_nonfinite_steps: 10
  spike_guard:
    enabled: false
    factor: 1.5
    window: 50
    skip: 5
    max_rollbacks: 10
profile:
  steps: null
  ranks:
  - 0
  level: 1
  aic_metrics: PipeUtilization
  l2_cache: false
  shapes: false
  memory: false
  stacks: false
  flops: false
  modules: false
model:
  family: mixtral
  config:
    hidden_size: 8
    intermediate_size: 8
    num_hidden_layers: 1
    num_attention_heads: 2
    num_key_value_heads: 2
    num_experts_per_tok: 2
    num_local_experts: 4
    router_aux_loss_coef: 0.5
  init: null
  output_init: null
data:
  train: /shared/team/corpus.jsonl
  val: null
  split: 9,1
  tokenizer: bytes
  seq_len: 16
  encoding: utf-8
  text_field: text
  skip_bad_records: false
  separator: null
