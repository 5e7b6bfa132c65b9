defaults:
  - resnet18
  - _self_

name: convnext_atto.d2_in1k
