# @package _global_
defaults:
  - override /head: ceasc

head:
  residual: none
