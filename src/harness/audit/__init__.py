"""Whether a loader delivers every sample once, in a fresh order, and resumes."""
