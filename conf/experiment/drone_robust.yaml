# @package _global_
# The fast recipe, trained on simulated night, haze and rain as well.
defaults:
  - override /recipe: fast

size:
  augment: harsh
