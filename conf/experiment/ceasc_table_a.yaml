# @package _global_
# What each layer adds before its ReLU.
defaults:
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      row: ceasc/residual_none,ceasc/residual_focal,ceasc/ceasc
