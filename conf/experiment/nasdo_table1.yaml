# @package _global_
# Detectors and backbones under both shifts and their no-shift twins.
defaults:
  - override /recipe: paper
  - override /data: bdd100k

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      row: retinanet256_resnet50,retinanet256_resnet101,retinanet256_resnet152,retinanet256_resnext50,retinanet256_resnext101,cascade_resnet50,cascade_resnet101,cascade_resnet152,cascade_resnext50,cascade_resnext101,faster_swin_t,faster_swin_s,cascade_swin_t,cascade_swin_s,nas_fpn_resnet50,nas_fpn_resnet101,nas_fpn_resnet152,nas_fpn_resnext50,nas_fpn_resnext101,nas_do
      shift: weather_iid,weather,time_iid,time
