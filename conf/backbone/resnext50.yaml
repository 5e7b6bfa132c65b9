defaults:
  - resnet18
  - _self_

name: resnext50_32x4d.tv_in1k
