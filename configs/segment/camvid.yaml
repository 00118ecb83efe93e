# CamVid's 11 classes at 240x180, sized for two CPU cores. Give the folders of the SegNet release:
#   data.train.images=DIR/train data.train.masks=DIR/trainannot data.val.images=DIR/val data.val.masks=DIR/valannot
task: segmentation
model:
  arch: unet
  encoder: timm/convnext_pico.d1_in1k
  pretrained: true
  decoder: {decoder_channels: [128, 64, 48, 32, 16]}
  head_lr_factor: 10
  loss:
    cross_entropy: 1.0
    dice: 1.0
    # The square roots of what `auto` gives, which itself makes the model see fences and people everywhere.
    class_weights: [0.9, 0.8, 2.2, 0.7, 1.5, 1.1, 2.1, 2.1, 1.4, 2.3, 2.5]
data:
  classes: [Sky, Building, Pole, Road, Pavement, Tree, SignSymbol, Fence, Car, Pedestrian, Bicyclist]
  ignore_index: 11
  crop_size: 160
  augment: {scale: [0.9, 1.6], color_jitter: 0.3}
train: {steps: 1400, batch_size: 8, ema_decay: 0.99}
optimizer: {name: adamw, lr: 3e-4, weight_decay: 0.05}
schedule: {name: poly, warmup_steps: 20}
eval: {every: null, flip: true, scales: [1.0, 1.5, 2.0]}
checkpoint: {every: 350}
