"""Heads turn a pyramid into raw outputs for each position."""
