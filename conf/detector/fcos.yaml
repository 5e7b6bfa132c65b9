# @package _global_
# With the width, depth and levels of its own paper.
defaults:
  - override /assigner: center_sampling

detector:
  name: fcos
  nms_iou: 0.6
  min_score: 0.02 # its paper has 0.05 for the class alone, before the centreness lowers it
width: 256
head:
  depth: 4
neck:
  strides: [8, 16, 32, 64, 128]
  extras: output
