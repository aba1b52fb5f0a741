"""Workloads: each knows its samples and how to turn ids into tensors."""
