# @package _global_
# What each layer adds before its ReLU.
defaults:
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      row: residual_none,residual_focal,ceasc
