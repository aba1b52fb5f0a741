"""Batchers turn the blocks that a backend has read into batches."""
