"""One module for each command. This is the only package that knows Hydra."""
