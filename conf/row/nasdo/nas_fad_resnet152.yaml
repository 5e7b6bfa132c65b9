# @package _global_
defaults:
  - override /task: search_retrain
  - override /nas: nas_fad
  - override /backbone: resnet152
