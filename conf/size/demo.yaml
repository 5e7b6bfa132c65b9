# @package _global_
# Enough to learn the demo scenes in a minute or two.
defaults:
  - override /backbone: tiny
  - override /optimizer: adamw
  - override /schedule: cosine

width: 64
head:
  start: 0.08 # under AdamW, a mask that starts half open can overshoot and stay shut
data:
  batch_size: 8
  repeats: 2
  crop: 128
  augment: flip
trainer:
  max_epochs: 6
  check_val_every_n_epoch: 2
detector: # of an R-CNN
  proposals: 50
  regions: 32
  hidden: 128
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
  optimizer=adamw:
    optimizer: { lr: 3.0e-3 }
  neck=fpn,residual_fpn detector!=faster_rcnn,cascade_rcnn:
    neck: { strides: [8, 16, 32] } # a crop is too small to train coarser levels, which then fire at random
