# @package _global_
# NAS-DO's own schedule, for task=search, task=retrain or task=search_retrain.
defaults:
  - override /recipe: paper
  - override /data: bdd100k
  - override /shift: weather
  - override /optimizer: search
  - override /schedule: cosine

when:
  size=paper:
    data: { batch_size: 8 }
    trainer: { max_epochs: 500 }
