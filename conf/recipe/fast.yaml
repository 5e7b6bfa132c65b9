# @package _global_
# A small ConvNeXt under a narrow, shallow head with one guided mask.
defaults:
  - override /mask: guided
  - override /backbone: convnext_atto
  - override /optimizer: adamw
  - override /schedule: cosine

size:
  width: 64
  adamw_lr: ${if_set:${init},4.0e-4,2.0e-3} # a trained model may be much wider, and has more to lose

usual:
  mask_start: 0.12
  depth: ${usual.lean.depth}
  strides: ${usual.lean.strides}

schedule:
  warmup_steps: 50

backbone_rate: 0.1
