"""`task=scan`: find the bad files and rows before a job is queued."""
