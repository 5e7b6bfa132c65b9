# @package _global_
defaults:
  - override /detector: cascade_rcnn
  - override /head: dense
  - override /backbone: resnext50
