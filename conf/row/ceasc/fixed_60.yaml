# @package _global_
defaults:
  - override /head: ceasc
  - override /mask: fixed

mask:
  ratio: 0.60
