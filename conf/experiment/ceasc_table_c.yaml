# @package _global_
# Interpolation as the context.
defaults:
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      row: dense,context_interpolation,ceasc
