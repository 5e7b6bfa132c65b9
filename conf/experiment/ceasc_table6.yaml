# @package _global_
# One mask ratio for the pyramid, or one for each level.
defaults:
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      row: global_mask,ceasc
