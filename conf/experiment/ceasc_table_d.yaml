# @package _global_
# 12, 15 and 24 epochs at the paper's size, and the same proportions at any other.
defaults:
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      ++stretch: 0.8,1.0,1.6
      head: dense,ceasc
