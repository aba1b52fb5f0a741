"""`task=audit`: whether a loader delivers every sample once, shuffles and resumes."""
