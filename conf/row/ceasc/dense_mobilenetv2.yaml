# @package _global_
defaults:
  - override /head: dense
  - override /backbone: mobilenetv2
