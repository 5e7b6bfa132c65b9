defaults:
  - resnet18
  - _self_

name: resnet152.tv_in1k
