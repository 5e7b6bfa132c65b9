# @package _global_
defaults:
  - override /detector: retinanet
  - override /head: dense
  - override /backbone: resnext101

width: 256
