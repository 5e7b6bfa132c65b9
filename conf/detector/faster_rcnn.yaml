# @package _global_
# With the width, depth and levels that it has in the CEASC paper.
defaults:
  - override /assigner: rpn

detector:
  name: faster_rcnn
  nms_iou: 0.5
width: 256
head:
  depth: 4
neck:
  strides: [4, 8, 16, 32, 64]
  extras: pool
