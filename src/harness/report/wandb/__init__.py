"""Logging to Weights & Biases.

W&B's client runs in a child process, where it can't hang or fail a run. `client` starts that
process, and only the scripts that it runs import the client: `client_settings`, `log_run` and
`workspace`.
"""
