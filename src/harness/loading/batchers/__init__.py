"""Batchers turn the blocks that a backend has read into batches, one kind for each way of ordering."""
