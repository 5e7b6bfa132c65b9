# @package _global_
defaults:
  - override /detector: retinanet
  - override /backbone: resnet50
  - override /head: querydet
