# @package _global_
defaults:
  - override /detector: retinanet
  - override /head: dense
  - override /neck: nas_fpn
  - override /backbone: resnet152

width: 256
