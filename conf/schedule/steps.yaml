name: steps
warmup_steps: 500
