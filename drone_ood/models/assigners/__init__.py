"""Assigners decide which ground-truth box each prior learns."""
