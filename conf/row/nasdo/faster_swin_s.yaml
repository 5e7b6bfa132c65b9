# @package _global_
defaults:
  - override /detector: faster_rcnn
  - override /head: dense
  - override /backbone: swin_s
  - override /optimizer: adamw

head:
  depth: 1
