# @package _global_
# The sparse convolution with a fixed mask ratio, and then with adaptive masking.
defaults:
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      row: ceasc/dense,ceasc/fixed_90,ceasc/ceasc
