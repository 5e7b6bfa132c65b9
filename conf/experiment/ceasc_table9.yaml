# @package _global_
# Both heads. The paper runs it with data=uavdt.
defaults:
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      head: dense,ceasc
