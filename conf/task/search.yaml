# @package _global_
defaults:
  - override /recipe: paper
  - override /detector: cascade_rcnn
  - override /head: dense
  - override /ood: feat_orth
  - override /backbone: supernet
  - override /optimizer: search

task: search
