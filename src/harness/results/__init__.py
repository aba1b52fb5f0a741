"""The result of a run: its types, its statistics, and reading and writing it."""
