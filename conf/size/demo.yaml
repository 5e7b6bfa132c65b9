# @package _global_
# Enough to learn the demo scenes in a minute or two.
defaults:
  - override /backbone: tiny
  - override /optimizer: adamw
  - override /schedule: cosine

usual:
  mask_start: 0.08 # under AdamW, a mask that starts half open can overshoot and stay shut
  strides: ${usual.lean.strides} # a crop is too small to train coarser levels, which then fire at random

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
  search:
    lr: 3.0e-3
    tolerance: 3.0e-3
    cells:
      width: 32
      nodes: 2
      window: 4
      swin_light: { width: 16, depth: 1, heads: 1 }
      swin_heavy: { width: 32, depth: 2, heads: 2 }
