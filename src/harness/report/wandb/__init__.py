"""Weights & Biases. Its client runs in a child process, where it can't hang or fail a run."""
