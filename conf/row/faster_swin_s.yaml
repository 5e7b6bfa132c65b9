# @package _global_
defaults:
  - override /detector: faster_rcnn
  - override /head: dense
  - override /backbone: swin_s
  - override /optimizer: adamw

usual:
  depth: 1
