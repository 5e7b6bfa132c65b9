# @package _global_
# Ways to compute the context.
defaults:
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      row: ceasc/context_conv3x3,ceasc/context_ghost,ceasc/context_cbam,ceasc/context_criss_cross,ceasc/ceasc
