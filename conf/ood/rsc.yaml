name: rsc
feature_share: 0.333 # muted in a challenged sample
sample_share: 0.333 # that are challenged
