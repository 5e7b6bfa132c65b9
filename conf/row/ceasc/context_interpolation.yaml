# @package _global_
defaults:
  - override /head: ceasc
  - override /mask: amm

head:
  context: interpolation
