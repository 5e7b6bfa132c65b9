"""The library: one function for each command, and `load`."""
