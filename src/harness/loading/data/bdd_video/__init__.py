"""A folder of videos, cut into clips."""
