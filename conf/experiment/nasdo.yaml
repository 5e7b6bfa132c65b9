# @package _global_
# NAS-DO's own schedule, for task=search, task=retrain or task=search_retrain.
defaults:
  - override /recipe: paper
  - override /data: bdd100k
  - override /shift: weather
  - override /optimizer: search
  - override /schedule: cosine

data:
  paper:
    batch_size: 8
    epochs: 500
