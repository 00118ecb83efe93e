version: 1
task: segmentation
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
  steps: 10
  epochs: null
  batch_size: 4
  micro_batch_size: null
  grad_clip: 1.0
  init_from: null
  ema_decay: null
  loader_workers: 0
optimizer:
  lr: 0.01
  weight_decay: 0.0
  name: sgd
  momentum: 0.0
  nesterov: false
schedule:
  warmup_steps: 0
  warmup_epochs: null
  warmup_shape: linear
  warmup_start: 0.0
  name: cosine
  decay_steps: null
  min_lr_ratio: 0.0
eval:
  enabled: true
  every: 500
  every_epochs: null
  split: val
  max_samples: 2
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
  arch: unet
  encoder: test_efficientnet
  pretrained: false
  output_stride: null
  decoder:
    decoder_channels:
    - 4
    - 4
    - 4
    - 4
    - 4
  aux_weight: 0.0
  head_lr_factor: 1.0
  norm: sync
  norm_momentum: null
  encoder_norm_eps: null
  loss:
    cross_entropy: 1.0
    focal: 0.0
    ohem: 0.0
    dice: 0.0
    lovasz: 0.0
    class_weights: null
    focal_gamma: 2.0
    ohem_threshold: 0.7
    ohem_min_share: 0.0625
data:
  layout: shapes
  root: null
  train: null
  val: null
  test: null
  sbd: null
  classes: null
  ignore_index: 255
  label_map: {}
  colors: null
  exif: auto
  crop_size: 64
  mean:
  - 0.485
  - 0.456
  - 0.406
  std:
  - 0.229
  - 0.224
  - 0.225
  augment:
    scale:
    - 0.5
    - 2.0
    base_size: null
    flip: true
    color_jitter: 0.0
    blur: 0.0
