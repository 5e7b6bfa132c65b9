# @package _global_
# The pyramid levels that the head sees.
defaults:
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      row: p3,p3_p4,p3_p5,p3_p7
