"""Ways to carry out a plan: each turns runs into blocks, in order."""
