name: feat_orth
threshold: 1.0e-3 # a weight up to this counts as zero
