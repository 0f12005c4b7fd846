"""Validation splits, cached features and batches."""
