defaults:
  - resnet18
  - _self_

name: resnext101_32x4d.gluon_in1k
