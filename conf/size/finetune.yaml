# @package _global_
# A schedule for your own images, chosen from their number, their objects and the device.
# The recipe gives the model and the optimizer.
defaults:
  - override /schedule: cosine

head:
  start: 0.08 # under AdamW, a mask that starts half open can overshoot and stay shut
data:
  image_size: auto
  crop: auto
  batch_size: 8
  repeats: 1
  augment: zoom
trainer:
  max_epochs: auto
  check_val_every_n_epoch: auto
