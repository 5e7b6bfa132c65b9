# @package _global_
defaults:
  - override /head: ceasc
  - override /mask: amm

loss:
  alpha: 0.0
