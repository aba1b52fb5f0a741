"""Letting time pass in a cache."""

import os


def make_old(folder):
    """Make it seem that nothing in the folder has been written or leased for years."""
    for path in folder.rglob("*"):
        os.utime(path, (1e9, 1e9))
