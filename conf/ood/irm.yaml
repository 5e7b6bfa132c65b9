name: irm
weight: 1.0
warmup_steps: 500 # during which the weight is 1
