"""Comparisons with peers. Run them as `python -m benchmarks`."""
