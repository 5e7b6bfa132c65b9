# @package _global_
# A narrow model, crops and a short schedule, for a CPU.
defaults:
  - override /optimizer: adamw
  - override /schedule: cosine

width: 64
head:
  start: 0.08 # under AdamW, a mask that starts half open can overshoot and stay shut
data:
  batch_size: 4
  repeats: 1
  crop: 320
  augment: flip
trainer:
  max_epochs: 4
  check_val_every_n_epoch: 4
detector: # of an R-CNN
  proposals: 500
  regions: 128
  hidden: 256
search:
  lr: 3.0e-3
  tolerance: 3.0e-3
backbone:
  cells: # of the super-net
    width: 32
    nodes: 2
    window: 4
    swin_light: { width: 16, depth: 1, heads: 1 }
    swin_heavy: { width: 32, depth: 2, heads: 2 }

when:
  optimizer=adamw,muon:
    optimizer: { lr: 4.0e-4 }
