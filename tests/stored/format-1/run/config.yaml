version: 1
task: tests.toy:ToyTask
run:
  name: run
  storage: /shared/runs
  seed: 0
cluster:
  launcher: local
  address: null
  device: cpu
  workers: 2
  wait_timeout_s: 1800.0
  resize_every_s: 60.0
  rank_table: null
  peak_tflops: null
npu:
  jit_compile: false
  fused_ops: true
engine:
  name: deepspeed
  zero_stage: 2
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
  steps: 10
  epochs: null
  batch_size: 7
  micro_batch_size: null
  grad_clip: 1.0
  init_from: null
  ema_decay: 0.9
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
  every: 5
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
  width: 7
  dropout: 0.0
  unused: false
data:
  samples: 50
  val_samples: 21
  salt: 0
  faults: []
  poison: null
  environment_to: null
  step_s: 0.0
  eval_s: 0.0
