"""Timing and operation counts."""
