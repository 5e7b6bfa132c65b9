# @package _global_
# A narrow model, crops and a short schedule, for a CPU.
defaults:
  - override /optimizer: adamw
  - override /schedule: cosine

size:
  width: 64
  batch_size: 4
  epochs: 4
  repeats: 1
  validate_every: 4
  crop: 320
  augment: flip
  adamw_lr: 4.0e-4
  proposals: 500
  regions: 128
  hidden: 256
