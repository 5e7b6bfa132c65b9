# @package _global_
defaults:
  - override /head: ceasc
  - override /mask: amm

head:
  context: conv3x3
