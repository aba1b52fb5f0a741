"""Trials: fresh processes, their ranks and their deadlines."""
