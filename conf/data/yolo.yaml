# @package _global_
defaults:
  - override /size: finetune
  - override /recipe: fast

data:
  name: yolo
  image_size: [1333, 800] # long and short side
