# @package _global_
defaults:
  - override /head: dense

head:
  conv: separable
