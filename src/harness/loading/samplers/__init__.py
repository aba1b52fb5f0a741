"""Pure functions from a catalog and a seed to a plan."""
