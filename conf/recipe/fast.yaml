# @package _global_
# The shipped model: MobileNetV4-Small and a residual pyramid, under a shallow head with one guided mask.
defaults:
  - override /mask: guided
  - override /backbone: mobilenetv4_s
  - override /neck: residual_fpn
  - override /optimizer: muon
  - override /schedule: linear

width: 96
backbone:
  auto_contrast: false
  norm_adaptation: 0.0
head:
  depth: 2
  start: 0.12
mask:
  spread: 1.0
average: 0.998
trainer:
  precision: mixed

when:
  head=ceasc: # batch norm has the same statistics on crops as on whole frames, and folds away
    head: { norm: bn, residual: focal, threshold: 0.3 }
  detector=gfl:
    detector: { bins: fine, min_score: 0.01 }
    assigner: { name: tal }
  neck=fpn,residual_fpn detector!=faster_rcnn,cascade_rcnn: # with one anchor size a level, an R-CNN needs them all
    neck: { strides: [8, 16, 32] }
  detector=faster_rcnn,cascade_rcnn:
    head: { depth: 1 }
  backbone!=mobilenetv4_s:
    backbone_rate: 0.1
  optimizer=adamw,muon:
    optimizer: { lr: 2.0e-3 }
  optimizer=adamw,muon init!=null,drone_fast,imagenet:
    optimizer: { lr: 4.0e-4 } # a trained model may be much wider, and has more to lose
  size=paper:
    data: { augment: zoom, crop: 320, batch_size: 8 }
  size=paper data=visdrone:
    data: { repeats: 6 }
    trainer: { max_epochs: 150 }
