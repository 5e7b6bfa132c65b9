# @package _global_
# For a few thousand images of your own, from ImageNet weights.
defaults:
  - override /optimizer: adamw
  - override /schedule: cosine

size:
  width: 128
  batch_size: 8
  epochs: 36
  repeats: 1
  validate_every: 2
  crop: null
  augment: gentle
  adamw_lr: 4.0e-4
  proposals: 1000
  regions: 512
  hidden: 1024
