"""Networks as plain `nn.Module`s. `build.build_model` makes one from plain settings."""
