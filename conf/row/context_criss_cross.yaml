# @package _global_
defaults:
  - override /head: ceasc

head:
  context: criss_cross
