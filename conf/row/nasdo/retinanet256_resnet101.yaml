# @package _global_
defaults:
  - override /detector: retinanet
  - override /head: dense
  - override /backbone: resnet101

width: 256
