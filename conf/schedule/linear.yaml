name: linear
warmup_steps: 200
hold: 0.5 # the fraction of the run before the rate starts to fall
