"""A scoreboard that sets `task=watch`'s figures beside the measured truth. Run `make accuracy`.

Each case in `cases/` is a small training loop. `loop.py` gives it a clock and a switch that makes
its loader free, `running.py` starts it with and without watch, and `scoring.py` does the
arithmetic. No module here imports the harness to find a truth.
"""
