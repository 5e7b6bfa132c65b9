# @package _global_
# Other ways to make the head cheaper.
defaults:
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      row: dense,dense_p3_p4,dense_separable,ceasc
