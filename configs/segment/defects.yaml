# Small defects on large, mostly good parts, sized for two CPU cores. Give the data, as in:
#   data.layout=labelme data.root=DIR data.val_fraction=0.2
task: segmentation
model:
  arch: unet
  encoder: resnet10t
  decoder: {decoder_channels: [64, 48, 32, 16, 16]}
  loss: {cross_entropy: 1.0, dice: 1.0}
data:
  # A defect is found from close by, and small crops give it a larger share of the pixels.
  crop_size: 64
  augment: {scale: [0.9, 1.1], color_jitter: 0.1, rare_crops: 0.5}
train: {steps: 400, batch_size: 16}
optimizer: {name: adamw, lr: 3e-3, weight_decay: 0.01}
schedule: {name: poly, warmup_steps: 20}
eval: {every: null}
