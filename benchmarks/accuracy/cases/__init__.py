"""The scoreboards' loops. Each module is a group, and importing it adds its cases to `CASES`.

The loops that test the time lost are slow by sleeping wherever they can, so that their times are
steady on few cores. Those of `causes`, `fed` and `lines` do real work, and only their training
step sleeps, as a host does while its GPU works. Most loops take two or three seconds. Those of
`faulty` and `correct` are not timed, and take about one.
"""

from benchmarks.accuracy.cases import (
    causes,
    correct,
    faulty,
    fed,
    gpu,
    libraries,
    lines,
    ranks,
    single,
)
from benchmarks.accuracy.loop import CASES

__all__ = [
    "CASES",
    "causes",
    "correct",
    "faulty",
    "fed",
    "gpu",
    "libraries",
    "lines",
    "ranks",
    "single",
]
