# @package _global_
# The fast recipe, run on a stretched image and under a mask that is slower to shut. It trains the same weights.
defaults:
  - override /recipe: fast

backbone:
  auto_contrast: true
head:
  threshold: 0.15
