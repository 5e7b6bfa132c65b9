# @package _global_
defaults:
  - override /detector: retinanet
  - override /head: dense
  - override /backbone: resnet50

width: 256
