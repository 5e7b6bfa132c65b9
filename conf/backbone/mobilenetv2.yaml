defaults:
  - resnet18
  - _self_

name: mobilenetv2_100.ra_in1k
