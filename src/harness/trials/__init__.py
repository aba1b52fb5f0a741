"""Runs a function on every rank, in fresh processes and under a deadline."""
