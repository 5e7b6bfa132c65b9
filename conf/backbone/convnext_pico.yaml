defaults:
  - resnet18
  - _self_

name: convnext_pico.d1_in1k
