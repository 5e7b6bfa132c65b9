# @package _global_
defaults:
  - faster_rcnn
  - _self_

detector:
  name: cascade_rcnn
  box_beta: 0.111 # of the proposals' smooth L1 loss
head:
  depth: 1
