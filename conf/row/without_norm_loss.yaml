# @package _global_
defaults:
  - override /head: ceasc

loss:
  alpha: 0.0
