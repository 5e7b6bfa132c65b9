"""Convolution on chosen rows of a packed feature pyramid. Knows nothing of detection."""
