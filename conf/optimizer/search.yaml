name: ${search.optimizer.name}
lr: ${search.optimizer.lr}
momentum: ${search.optimizer.momentum}
weight_decay: ${search.optimizer.weight_decay}
