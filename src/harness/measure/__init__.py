"""Timing and checking an iterable of batches."""
