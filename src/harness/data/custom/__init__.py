"""The user's own code: finding it, reading a dataset of theirs, and watching it work."""
