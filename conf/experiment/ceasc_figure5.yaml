# @package _global_
# Fixed mask ratios beside adaptive masking.
defaults:
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      row: ceasc/fixed_50,ceasc/fixed_60,ceasc/fixed_70,ceasc/fixed_80,ceasc/fixed_90,ceasc/fixed_95,ceasc/fixed_975,ceasc/ceasc
