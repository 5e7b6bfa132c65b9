"""Detectors own priors, assignment, losses and decoding."""
