# @package _global_
defaults:
  - override /detector: retinanet
  - override /head: dense
  - override /backbone: resnet152

width: 256
