# @package _global_
defaults:
  - override /head: ceasc

head:
  context: conv3x3
