# A four-block ResNet that trains from scratch, so nothing is downloaded.
defaults:
  - resnet18
  - _self_

name: test_resnet
pretrained: false
