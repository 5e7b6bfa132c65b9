# @package _global_
# The residual, CE-GN and L_norm, added one at a time.
defaults:
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      row: dense,residual_only,without_norm_loss,ceasc
