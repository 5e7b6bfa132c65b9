# @package _global_
# Fixed mask ratios beside adaptive masking.
defaults:
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      row: fixed_50,fixed_60,fixed_70,fixed_80,fixed_90,fixed_95,fixed_975,ceasc
