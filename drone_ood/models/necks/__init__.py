"""Necks turn backbone features into a pyramid of one width."""
