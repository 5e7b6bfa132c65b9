# @package _global_
# Interpolation as the context.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      row: dense,context_interpolation,ceasc
