# @package _global_
# With the width, depth and levels that it has in the CEASC paper.
defaults:
  - override /assigner: max_iou

detector:
  name: retinanet
  nms_iou: 0.5
width: 512
head:
  depth: 4
neck:
  strides: [8, 16, 32, 64, 128]
  extras: input
