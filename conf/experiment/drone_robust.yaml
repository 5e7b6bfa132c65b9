# @package _global_
# The fast recipe under a mask that is slower to shut on faint objects.
defaults:
  - override /recipe: fast

head:
  threshold: 0.15
