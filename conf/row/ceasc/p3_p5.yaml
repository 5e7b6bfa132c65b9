# @package _global_
defaults:
  - override /head: ceasc
  - override /mask: amm

neck:
  strides: [8, 16, 32]
