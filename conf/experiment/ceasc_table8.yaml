# @package _global_
# Light backbones and QueryDet.
defaults:
  - override /recipe: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      row: ceasc/dense,ceasc/dense_mobilenetv2,ceasc/dense_shufflenetv2,ceasc/ceasc,ceasc/retinanet_dense,ceasc/querydet,ceasc/querydet_csq,ceasc/retinanet_ceasc
