# @package _global_
# For a few thousand images of your own, from ImageNet weights.
defaults:
  - override /optimizer: adamw
  - override /schedule: cosine

usual:
  mask_start: 0.08 # under AdamW, a mask that starts half open can overshoot and stay shut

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
  search:
    lr: 3.0e-4
    tolerance: 1.0e-3
    cells:
      width: 96
      nodes: 3
      window: 7
      swin_light: { width: 96, depth: 2, heads: 2 }
      swin_heavy: { width: 192, depth: 4, heads: 4 }
