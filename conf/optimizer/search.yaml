name: sgd # with NAS-DO's settings
lr: 0.025
momentum: 0.9
weight_decay: 3.0e-4
