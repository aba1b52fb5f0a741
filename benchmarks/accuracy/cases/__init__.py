"""The scoreboard's loops. Each module is a group, and importing it adds its cases to `CASES`.

Loops are slow by sleeping wherever they can, so that their times are steady on few cores. Most
take two epochs and about two seconds.
"""

from benchmarks.accuracy.cases import gpu, libraries, ranks, single
from benchmarks.accuracy.loop import CASES

__all__ = ["CASES", "gpu", "libraries", "ranks", "single"]
