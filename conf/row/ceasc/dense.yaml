# @package _global_
defaults:
  - override /head: dense
