# @package _global_
# A schedule for a few thousand images of your own. The recipe gives the model and the optimizer.
defaults:
  - override /schedule: cosine

head:
  start: 0.08 # under AdamW, a mask that starts half open can overshoot and stay shut
data:
  batch_size: 8
  repeats: 1
  augment: gentle
trainer:
  max_epochs: 36
  check_val_every_n_epoch: 2
