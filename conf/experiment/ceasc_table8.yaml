# @package _global_
# Light backbones and QueryDet.
defaults:
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      row: dense,dense_mobilenetv2,dense_shufflenetv2,ceasc,retinanet_dense,querydet,querydet_csq,retinanet_ceasc
