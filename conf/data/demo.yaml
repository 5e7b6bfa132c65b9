# @package _global_
defaults:
  - override /size: demo

data:
  name: demo
  image_size: [320, 256] # long and short side
  scenes:
    train: 512
    val: 64
  bias: 0.0 # how strongly the light gives the class away in training, and only there
  shifts:
    time: { source: [day, dusk], target: [night] }
