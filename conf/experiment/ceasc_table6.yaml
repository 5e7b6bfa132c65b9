# @package _global_
# One mask ratio for the pyramid, or one for each level.
defaults:
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      row: ceasc/global_mask,ceasc/ceasc
