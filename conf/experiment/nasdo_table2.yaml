# @package _global_
# NAS-DO with each training method, under both shifts.
defaults:
  - override /recipe: paper
  - override /data: bdd100k
  - override /task: search_retrain
  - override /optimizer: search
  - override /schedule: cosine

search:
  inherit: true

when:
  size=paper:
    data: { batch_size: 8 }
    trainer: { max_epochs: 500 }

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      ood: erm,irm,vrex,rsc,feat_orth
      shift: weather,time
