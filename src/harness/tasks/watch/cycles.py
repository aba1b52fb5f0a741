"""Finding out whether `itertools.cycle` is what takes a loader's batches.

A cycle runs in C and replays its batches without calling the loader, so no hook sees it. But when
the loader runs out, the garbage collector's list of objects shows whether a cycle holds it.
"""

import gc
import itertools
import sys
import traceback
from types import GeneratorType
from typing import Any, Literal

from harness.system.user_code import is_library

_WRAPPERS = (enumerate, zip, map, filter, itertools.islice, itertools.chain, tuple)
_DEEPEST = 4


def may_use_cycle() -> bool:
    """Say whether the code on this thread's stack names a cycle, and so is worth a search."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if "cycle" in frame.f_code.co_names and frame.f_globals is not globals():
            return True
        if not is_library(frame.f_code.co_filename):
            values = list(frame.f_globals.values())
            if any(value is itertools.cycle or value is itertools for value in values):
                return True
    return False


def find_cycle(iterator: Any) -> Literal["iterator", "generator"] | None:
    """Return how a cycle reads this iterator: itself, or through a generator that is running."""
    frames = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
    held = gc.get_referents(*(each for each in gc.get_objects() if type(each) is itertools.cycle))
    for _ in range(_DEEPEST):
        if any(each is iterator for each in held):
            return "iterator"
        if any(type(each) is GeneratorType and each.gi_frame in frames for each in held):
            return "generator"
        held = gc.get_referents(*(each for each in held if type(each) in _WRAPPERS))
    return None
