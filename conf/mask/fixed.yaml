# @package _global_
mask:
  name: fixed
  ratio: 0.9 # the inactive ratio
loss:
  alpha: 1.0 # weight of L_norm
  beta: 10.0 # weight of the mask's loss
