# @package _global_
defaults:
  - override /detector: faster_rcnn
  - override /head: dense
  - override /backbone: swin_t
  - override /optimizer: adamw

head:
  depth: 1
