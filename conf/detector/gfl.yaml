# @package _global_
# With the width, depth and levels that it has in the CEASC paper.
defaults:
  - override /assigner: atss

detector:
  name: gfl
  nms_iou: 0.6
width: 512
head:
  depth: 4
neck:
  strides: [8, 16, 32, 64, 128]
  extras: output
