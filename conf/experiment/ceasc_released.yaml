# @package _global_
# The loss weights of CEASC's released code, which are the paper's swapped.
defaults:
  - override /recipe: paper

loss:
  alpha: 10.0
  beta: 1.0
