# @package _global_
defaults:
  - override /size: finetune
  - override /recipe: fast

data:
  name: mot

when: # unless the shipped model's backbone is not the one to train
  recipe=fast,accurate backbone=mobilenetv4_s backbone.name=null backbone.pretrained=null:
    init: drone_fast
