# @package _global_
# A search and a retraining for each training method, under both shifts.
defaults:
  - override /recipe: paper
  - override /data: bdd100k
  - override /task: search_retrain

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      ood: erm,irm,vrex,rsc,feat_orth
      shift: weather,time
