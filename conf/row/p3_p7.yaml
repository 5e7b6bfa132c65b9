# @package _global_
defaults:
  - override /head: ceasc

neck:
  strides: [8, 16, 32, 64, 128]
