defaults:
  - resnet18
  - _self_

name: convnext_tiny.fb_in1k
