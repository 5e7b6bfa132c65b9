# @package _global_
# Other ways to make the head cheaper.
defaults:
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      row: ceasc/dense,ceasc/dense_p3_p4,ceasc/dense_separable,ceasc/ceasc
