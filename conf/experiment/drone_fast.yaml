# @package _global_
defaults:
  - override /recipe: fast
