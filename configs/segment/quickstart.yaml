# A small U-Net that learns generated shapes in about a minute on two cores.
task: segmentation
model:
  arch: unet
  encoder: mobilenetv3_small_050
  decoder: {decoder_channels: [64, 48, 32, 16, 16]}
data:
  layout: shapes
  crop_size: 64
  augment: {scale: [0.9, 1.2]}
train: {steps: 300, batch_size: 16}
optimizer: {name: adamw, lr: 1e-2, weight_decay: 0.01}
schedule: {name: poly, warmup_steps: 10}
eval: {every: 150}
