"""The command line: its arguments, the life of one job, sweeps and Slurm."""
