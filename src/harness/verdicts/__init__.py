"""Pure functions from evidence to figures, causes and findings. They use no torch, process or file.

Every task that has the evidence for a verdict gets it from here, so all tasks agree.
"""
