# @package _global_
# Interpolation as the context.
defaults:
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      row: ceasc/dense,ceasc/context_interpolation,ceasc/ceasc
