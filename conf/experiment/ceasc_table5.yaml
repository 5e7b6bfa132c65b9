# @package _global_
# Ways to compute the context.
defaults:
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      row: context_conv3x3,context_ghost,context_cbam,context_criss_cross,ceasc
