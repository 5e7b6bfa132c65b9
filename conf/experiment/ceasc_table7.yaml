# @package _global_
# The pyramid levels that the head sees.
defaults:
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      row: ceasc/p3,ceasc/p3_p4,ceasc/p3_p5,ceasc/p3_p7
