# @package _global_
# The fast recipe, whose backbone copes with the dark, under a mask that is slower to shut.
defaults:
  - override /recipe: fast

head:
  threshold: 0.25
