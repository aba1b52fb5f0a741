"""The result record: its statistics, and reading and writing it."""
