# @package _global_
defaults:
  - override /recipe: paper
  - override /detector: cascade_rcnn
  - override /head: dense
  - override /ood: feat_orth
  - override /backbone: supernet

task: search_retrain
search:
  optimizer: { name: sgd, lr: 0.025, momentum: 0.9, weight_decay: 3.0e-4 } # of the weights, in the search
