name: adamw
lr: 1.0e-4
weight_decay: 0.05
