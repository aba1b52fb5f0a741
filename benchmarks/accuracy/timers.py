"""Timers that give the true time of a dataset's lines and transforms, in any worker."""

import ast
import json
import sys
import time
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path


class Timers:
    """Appends each timing to a file, which workers share. Without a file, it times nothing."""

    def __init__(self, path):
        self._path = path

    def block(self, name):
        """Time the lines of a `with` statement. They must not call a function of the case's own."""
        if not self._path:
            return nullcontext()
        caller = sys._getframe(1)
        return self._timing(name, caller.f_code.co_filename, caller.f_lineno)

    def add_to(self, transforms):
        """Time these objects' calls. Each gets a subclass, since a wrapper would break Compose."""
        if self._path:
            for transform in transforms:
                transform.__class__ = self._timed_class(type(transform))

    def totals(self):
        """Return each timer's name and seconds, with the file and the lines of its block."""
        if not self._path:
            return []
        seconds = Counter()
        for *timer, took in map(json.loads, self._path.read_text().splitlines()):
            seconds[tuple(timer)] += took
        return [
            {"name": name, "seconds": total, **_extent(file, line)}
            for (name, file, line), total in seconds.items()
        ]

    def _timed_class(self, base):
        def call(transform, *arguments, **options):
            with self._timing(base.__name__):
                return base.__call__(transform, *arguments, **options)

        return type(base)(base.__name__, (base,), {"__call__": call})

    @contextmanager
    def _timing(self, name, file=None, line=None):
        began = time.perf_counter()
        yield
        took = time.perf_counter() - began
        with self._path.open("a") as log:
            log.write(json.dumps([name, file, line, took]) + "\n")


def _extent(file, line):
    if file is None:
        return {"file": None}
    nodes = ast.walk(ast.parse(Path(file).read_text()))
    block = next(node for node in nodes if isinstance(node, ast.With) and node.lineno == line)
    return {"file": Path(file).name, "first": line + 1, "last": block.end_lineno}
