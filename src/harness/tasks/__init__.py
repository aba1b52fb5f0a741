"""Short scripts over the other parts, one for each value of `task`."""
