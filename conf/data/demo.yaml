# @package _global_
defaults:
  - override /size: demo

data:
  name: demo
  image_size: [320, 256] # long and short side
  scenes:
    train: 512
    val: 64
  shifts:
    time: { source: [day, dusk], target: [night] }
