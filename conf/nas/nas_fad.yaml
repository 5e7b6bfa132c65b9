# @package _global_
# A search for the two towers of FCOS, on an ImageNet backbone.
defaults:
  - override /detector: fcos
  - override /backbone: resnet50
  - override /ood: erm

nas: nas_fad
head:
  name: supernet

when:
  size=demo backbone=resnet50:
    backbone: { name: test_resnet, pretrained: false }
  size=demo,small:
    head: { nodes: 2 }
  task=search optimizer=search:
    optimizer: { lr: 0.004, weight_decay: 1.0e-4 }
  task=search_retrain:
    search: { optimizer: { lr: 0.004, weight_decay: 1.0e-4 } }
