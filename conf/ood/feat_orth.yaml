# @package _global_
ood:
  name: feat_orth
  threshold: 1.0e-3 # a weight up to this counts as zero
loss:
  lambda_ctx: 0.1 # weight of the domain classifier's loss
  lambda_p: 1.0 # weight of the penalty, which lies from 0 to 1
