# @package _global_
defaults:
  - override /recipe: accurate
