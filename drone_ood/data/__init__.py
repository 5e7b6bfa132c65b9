"""Datasets as lists of records, and the way from records to batches."""
