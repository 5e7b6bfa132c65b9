# @package _global_
# Enough to learn the demo scenes in a minute or two.
defaults:
  - override /backbone: tiny
  - override /optimizer: adamw
  - override /schedule: cosine

size:
  width: 64
  batch_size: 8
  epochs: 6
  repeats: 2
  validate_every: 2
  crop: 128
  augment: flip
  adamw_lr: 3.0e-3
  proposals: 50
  regions: 32
  hidden: 128
