# @package _global_
defaults:
  - override /head: ceasc
  - override /mask: amm

head:
  norm: none
loss:
  alpha: 0.0
