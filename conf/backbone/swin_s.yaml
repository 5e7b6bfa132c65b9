defaults:
  - resnet18
  - _self_

name: swin_small_patch4_window7_224.ms_in1k
