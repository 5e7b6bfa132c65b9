# @package _global_
mask:
  name: guided
  weight: 8.0 # of a missed positive, against a wasted position
  spread: 2.0 # training lowers each image's threshold by up to this many logits
head:
  start: 0.12
loss:
  beta: 1.0 # weight of the mask's loss
