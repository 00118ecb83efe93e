# DeepLabV3+ on Cityscapes, for 8 NPUs. Give the data set's folder with data.root=DIR.
# This recipe has not been run.
task: segmentation
cluster: {device: npu, workers: 8}
model:
  arch: deeplabv3plus
  encoder: resnet101
  pretrained: true
  output_stride: 16
  aux_weight: 0.4
  head_lr_factor: 10
data:
  layout: cityscapes
  crop_size: 768
  augment: {scale: [0.5, 2.0], color_jitter: 0.25}
train: {steps: 40000, batch_size: 16, grad_clip: null, loader_workers: 4}
optimizer: {name: sgd, lr: 0.01, momentum: 0.9, weight_decay: 1e-4}
schedule: {name: poly, power: 0.9, warmup_steps: 500}
eval: {every: 4000}
checkpoint: {every: 2000}
