name: center_sampling
