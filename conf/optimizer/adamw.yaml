name: adamw
lr: ${size.adamw_lr}
weight_decay: 0.05
