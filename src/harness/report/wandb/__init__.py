"""Logging to Weights & Biases.

W&B's client runs in a child process, where it can't hang or fail a run. `publish` starts that
process, and only the scripts that it runs, `log_run` and `workspace`, import the client.
"""
