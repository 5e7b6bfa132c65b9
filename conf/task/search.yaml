# @package _global_
defaults:
  - override /detector: cascade_rcnn
  - override /head: dense
  - override /ood: feat_orth
  - override /backbone: supernet
  - override /optimizer: search

task: search
