name: rsc
feature_ratio: 0.333 # muted in a challenged sample
sample_ratio: 0.333 # that are challenged
