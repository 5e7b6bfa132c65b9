# @package _global_
defaults:
  - override /head: ceasc

head:
  norm: gn
