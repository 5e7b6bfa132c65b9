# @package _global_
mask:
  name: amm_global
loss:
  alpha: 1.0 # weight of L_norm
  beta: 10.0 # weight of the mask's loss
