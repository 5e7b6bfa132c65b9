# @package _global_
# A narrow model, crops and a short schedule, for a CPU.
defaults:
  - override /optimizer: adamw
  - override /schedule: cosine

usual:
  mask_start: 0.08 # under AdamW, a mask that starts half open can overshoot and stay shut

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
  search:
    lr: 3.0e-3
    tolerance: 3.0e-3
    cells:
      width: 32
      nodes: 2
      window: 4
      swin_light: { width: 16, depth: 1, heads: 1 }
      swin_heavy: { width: 32, depth: 2, heads: 2 }
