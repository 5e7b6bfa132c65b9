# @package _global_
defaults:
  - override /head: ceasc

head:
  norm: none
loss:
  alpha: 0.0
