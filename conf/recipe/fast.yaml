# @package _global_
# A small ConvNeXt under a narrow, shallow head with one guided mask.
defaults:
  - override /mask: guided
  - override /backbone: convnext_atto
  - override /optimizer: adamw
  - override /schedule: cosine

width: 64
head:
  depth: 2
  start: 0.12
schedule:
  warmup_steps: 50
backbone_rate: 0.1

when:
  optimizer=adamw init=null:
    optimizer: { lr: 2.0e-3 }
  optimizer=adamw init!=null:
    optimizer: { lr: 4.0e-4 } # a trained model may be much wider, and has more to lose
  neck=fpn detector!=faster_rcnn,cascade_rcnn: # with one anchor size a level, an R-CNN needs them all
    neck: { strides: [8, 16, 32] }
  detector=faster_rcnn,cascade_rcnn:
    head: { depth: 1 }
