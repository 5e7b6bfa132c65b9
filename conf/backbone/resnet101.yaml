defaults:
  - resnet18
  - _self_

name: resnet101.tv_in1k
