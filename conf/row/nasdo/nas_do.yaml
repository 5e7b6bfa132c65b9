# @package _global_
defaults:
  - override /task: search_retrain
  - override /optimizer: search
  - override /schedule: cosine

search:
  inherit: true

when:
  size=paper:
    data: { batch_size: 8 }
    trainer: { max_epochs: 500 }
