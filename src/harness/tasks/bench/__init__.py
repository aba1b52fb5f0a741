"""`task=bench`: how fast a loader is, and why it is no faster."""
