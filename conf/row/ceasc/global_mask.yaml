# @package _global_
defaults:
  - override /head: ceasc
  - override /mask: amm_global
