# @package _global_
# The fast recipe at a larger input.
defaults:
  - fast
  - _self_

data:
  image_size: [1920, 1152]
