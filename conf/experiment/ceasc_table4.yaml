# @package _global_
# Normalisation in the sparse layers.
defaults:
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      row: dense,residual_only,norm_gn,norm_bn,norm_in,ceasc
