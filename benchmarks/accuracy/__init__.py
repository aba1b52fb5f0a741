"""Scoreboards that set `task=watch`'s figures beside the measured truth. Run `make accuracy`.

Each case in `cases/` is a small training loop. `loop.py` gives it a clock and a switch,
`samples.py` its data, and `timers.py` the true time of its lines. The cases that test findings are
built from `training.py`. `running.py` starts a case with and without watch, `scoring.py` does the
arithmetic, and `boards.py` says what is run and printed for each kind of case. No module here
imports the harness to find a truth.

To add a kind of scoreboard, add a module of loops to `cases/`, and a `Board` for it to `BOARDS`.
"""
