name: cosine
warmup_steps: 200
