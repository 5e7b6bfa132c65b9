# @package _global_
# NAS-DO's procedure: a search, and then its own schedule for the same weights. It also takes task=search or retrain.
defaults:
  - override /recipe: paper
  - override /data: bdd100k
  - override /shift: weather
  - override /task: search_retrain
  - override /optimizer: search
  - override /schedule: cosine

when:
  task=search_retrain nas!=nas_fad:
    search: { inherit: true }
  size=paper:
    data: { batch_size: 8 }
    trainer: { max_epochs: 500 }
