"""Scoring protocols as torchmetrics metrics, and result files."""
