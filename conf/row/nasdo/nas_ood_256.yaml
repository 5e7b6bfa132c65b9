# @package _global_
defaults:
  - override /task: search_retrain
  - override /nas: nas_ood
  - override /optimizer: search
  - override /schedule: cosine

when:
  size=paper:
    data: { batch_size: 8 }
    trainer: { max_epochs: 500 }
    backbone: { cells: { width: 256, depth: 4 } }
