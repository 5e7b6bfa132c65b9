# @package _global_
# Normalisation in the sparse layers.
defaults:
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      row: ceasc/dense,ceasc/residual_only,ceasc/norm_gn,ceasc/norm_bn,ceasc/norm_in,ceasc/ceasc
