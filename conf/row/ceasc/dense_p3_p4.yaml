# @package _global_
defaults:
  - override /head: dense

neck:
  strides: [8, 16]
