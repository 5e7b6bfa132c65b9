# @package _global_
# The fast recipe, adapted to each image and under a mask that is slower to shut. It runs on the same weights.
defaults:
  - override /recipe: fast

backbone:
  auto_contrast: true
  norm_adaptation: 0.3
head:
  threshold: 0.15
