# @package _global_
# The residual, CE-GN and L_norm, added one at a time.
defaults:
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      row: ceasc/dense,ceasc/residual_only,ceasc/without_norm_loss,ceasc/ceasc
