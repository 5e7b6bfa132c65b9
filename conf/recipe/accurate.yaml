# @package _global_
# The fast recipe with a larger backbone and a wider head.
defaults:
  - fast
  - override /backbone: convnext_pico
  - _self_

width: 96
