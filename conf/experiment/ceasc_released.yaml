# @package _global_
# The loss weights of CEASC's released code, which are the paper's swapped.
loss:
  alpha: 10.0
  beta: 1.0
