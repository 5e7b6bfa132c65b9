# @package _global_
# Four detectors, each with both heads.
defaults:
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      detector: gfl,retinanet,faster_rcnn,fsaf
      head: dense,ceasc
