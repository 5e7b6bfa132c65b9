defaults:
  - resnet18
  - _self_

name: shufflenet_v2_x1_0
