# @package _global_
defaults:
  - override /task: search_retrain
