# @package _global_
# Detectors and backbones under both shifts and their no-shift twins.
defaults:
  - override /recipe: paper
  - override /data: bdd100k

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      row: nasdo/retinanet256_resnet50,nasdo/retinanet256_resnet101,nasdo/retinanet256_resnet152,nasdo/retinanet256_resnext50,nasdo/retinanet256_resnext101,nasdo/cascade_resnet50,nasdo/cascade_resnet101,nasdo/cascade_resnet152,nasdo/cascade_resnext50,nasdo/cascade_resnext101,nasdo/faster_swin_t,nasdo/faster_swin_s,nasdo/cascade_swin_t,nasdo/cascade_swin_s,nasdo/nas_fpn_resnet50,nasdo/nas_fpn_resnet101,nasdo/nas_fpn_resnet152,nasdo/nas_fpn_resnext50,nasdo/nas_fpn_resnext101,nasdo/nas_fad_resnet50,nasdo/nas_fad_resnet101,nasdo/nas_fad_resnet152,nasdo/nas_fad_resnext50,nasdo/nas_fad_resnext101,nasdo/nas_ood_36,nasdo/nas_ood_256,nasdo/nas_do
      shift: weather_iid,weather,time_iid,time
