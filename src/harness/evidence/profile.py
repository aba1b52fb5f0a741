"""The evidence about a loader's code: its sampled stacks, and what a few samples were seen to hold.

Workers send both as counters, whose names `system.profile.observation` makes. This reads them.
"""

import ast
import json
import linecache
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from harness.results.result import RankFigures
from harness.system.profile import OBSERVED, Owner, observation

_MOST_OBSERVATIONS = 400  # that one rank keeps for one loader
_LONGEST_LINE = 160
_INSTALLED = re.compile(r".*[/\\](?:(?:site|dist)-packages|python3\.\d+|src(?=/harness/))[/\\]")


class Frame(NamedTuple):
    path: str
    line: int
    function: str
    owner: Owner

    @property
    def file(self) -> str:
        """The path as a reader wants it: from its package, or from the working folder."""
        if self.owner != "user":
            return _INSTALLED.sub("", self.path)
        return self.path.removeprefix(os.getcwd() + os.sep)

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.path) if self.owner == 'user' else self.file}:{self.line}"


class Stack(NamedTuple):
    """One place at which a loader was seen to work, with the time that it spent there."""

    frames: tuple[Frame, ...]  # outermost first
    ns: int
    callee: str = ""  # the name of the native function that the innermost frame was calling
    transform: str | None = None
    state: Literal["running", "blocked", "gc"] = "running"
    is_collating: bool = False
    # "first" is a worker's first batch, and "unusual" one that took far longer than the others.
    batch: Literal["usual", "first", "unusual"] = "usual"


class Decoded(NamedTuple):
    library: str
    width: int
    height: int
    is_jpeg: bool
    file_bytes: int  # 0 if not known


class Resized(NamedTuple):
    width: int
    height: int
    new_width: int
    new_height: int


class BatchSize(NamedTuple):
    bytes: int
    bytes_as_uint8: int  # if its pictures of floats were uint8
    arrays: int
    dtype: str  # of its largest array


class Threads(NamedTuple):
    """The native threads of one worker."""

    active: int
    runnable: float  # on average, running or waiting for a core
    torch: int  # that library's limit
    opencv: int  # 0 if it is not in use


@dataclass(frozen=True)
class Profile:
    """All that was observed of one loader. A list holds an entry for each time it was seen."""

    stacks: list[Stack] = field(default_factory=list)
    looks: int = 0  # that the sampler took
    is_fair: bool = True  # or Python code may be charged to the next call that releases the GIL
    source: dict[tuple[str, int], str] = field(default_factory=dict)  # by path and line
    sizes: dict[str, tuple[str | None, str | None]] = field(default_factory=dict)  # by transform
    decoded: list[Decoded] = field(default_factory=list)
    resized: list[Resized] = field(default_factory=list)
    cropped: list[Resized] = field(default_factory=list)
    kept_pixels: int = 0  # of the largest picture in a finished sample
    # The rough size of the pictures on which Pillow spent the median of its decoding time.
    costly_size: tuple[int, int] | None = None
    batches: list[BatchSize] = field(default_factory=list)
    threads: list[Threads] = field(default_factory=list)
    video_functions: set[tuple[str, str]] = field(default_factory=set)  # their paths and names
    pinned: dict[int, int] = field(default_factory=dict)  # allowed cores, by a worker's only core

    @property
    def followed_picture(self) -> Decoded | None:
        """The picture of median size, among those of the samples that were followed."""
        by_size = sorted(self.decoded, key=lambda each: each.width * each.height)
        return by_size[len(by_size) // 2] if by_size else None

    @property
    def costly_picture(self) -> Decoded | None:
        """A picture like those that take the time, which may be few and far larger than most."""
        usual, (width, height) = self.followed_picture, self.costly_size or (0, 0)
        if usual is None or (factor := width * height / (usual.width * usual.height)) < 3:
            return usual
        return usual._replace(width=width, height=height, file_bytes=int(factor * usual.file_bytes))


def read_profile(ranks: Iterable[RankFigures], began: float | None = None) -> Profile:
    """Add up the ranks' observations. A file that changed after `began` gives no source text."""
    totals: Counter[str] = Counter()
    for rank in ranks:
        totals.update(rank.observed)
    facts: defaultdict[str, list[tuple[Any, int]]] = defaultdict(list)
    for key, amount in totals.most_common():
        kind, *values = json.loads(key.removeprefix(OBSERVED))
        facts[kind].append((values, amount))

    def each_time(kind: str, make: Any) -> list[Any]:
        return [make(*values) for values, times in facts[kind] for _ in range(times)]

    source = _Source(began)
    stacks = []
    for (frames, span, *rest), ns in facts["stack"]:
        frames = tuple(Frame(*frame) for frame in frames)
        stacks.append(Stack(frames, ns, source.callee(frames[-1], span) if frames else "", *rest))
    places = {(frame.path, frame.line) for stack in stacks for frame in stack.frames}
    return Profile(
        stacks,
        looks=sum(times for _, times in facts["looks"]),
        is_fair=not facts["looks"] or facts["looks"][0][0] == [True],
        source={at: text[:_LONGEST_LINE] for at in places if (text := source.line(*at).strip())},
        sizes={name: (given, made) for (name, given, made), _ in reversed(facts["sizes"])},
        decoded=each_time("decoded", Decoded),
        resized=each_time("resized", Resized),
        cropped=each_time("cropped", Resized),
        kept_pixels=max((pixels for (pixels,), _ in facts["kept"]), default=0),
        costly_size=_median_size(facts["decoding"]),
        batches=each_time("batch", BatchSize),
        threads=each_time("threads", Threads),
        video_functions={(path, name) for (path, name), _ in facts["video"]},
        pinned={core: allowed for (core, allowed), _ in facts["pinned"]},
    )


def _median_size(times: list[tuple[Any, int]]) -> tuple[int, int] | None:
    left_ns = sum(ns for _, ns in times) / 2
    for (width, height), ns in sorted(times, key=lambda pair: pair[0][0] * pair[0][1]):
        if (left_ns := left_ns - ns) <= 0:
            return width, height
    return None


class _Source:
    def __init__(self, began: float | None) -> None:
        self._began = began
        self._lines: dict[str, list[str]] = {}

    def line(self, path: str, number: int) -> str:
        if path not in self._lines:
            self._lines[path] = []
            with suppress(OSError):
                if self._began is None or os.stat(path).st_mtime <= self._began:
                    linecache.checkcache(path)
                    self._lines[path] = linecache.getlines(path)
        return "".join(self._lines[path][number - 1 : number])

    def callee(self, frame: Frame, span: list[int | None] | None) -> str:
        """Return the name of the function that a frame calls. Without columns, go by its line."""
        if not span or None in span:
            names = re.findall(r"(\w+)\(", self.line(frame.path, frame.line))
            return str(names[0]) if len(names) == 1 else ""
        first, last, start, stop = (number or 0 for number in span)
        lines = [self.line(frame.path, number).encode() for number in range(first, last + 1)]
        lines[-1] = lines[-1][:stop]
        lines[0] = lines[0][start:]
        with suppress(SyntaxError, ValueError, RecursionError):
            called = getattr(ast.parse(b"(%s)" % b"".join(lines), mode="eval").body, "func", None)
            return str(getattr(called, "attr", getattr(called, "id", "")))
        return ""


def split_observed(counters: Mapping[str, int]) -> tuple[dict[str, int], dict[str, int]]:
    """Return the plain counters, and those that are observations."""
    observed = {key: amount for key, amount in counters.items() if key.startswith(OBSERVED)}
    return {key: amount for key, amount in counters.items() if key not in observed}, observed


def thin_observations(counters: dict[str, int]) -> None:
    """Bound the number of observations. Rare stacks lose the frames below the user's last line."""
    if len(counters) <= _MOST_OBSERVATIONS:
        return
    stacks = [key for key in counters if key.startswith(observation("stack")[:-1])]
    for key in sorted(stacks, key=counters.__getitem__)[: -_MOST_OBSERVATIONS // 4]:
        kind, frames, _, *rest = json.loads(key.removeprefix(OBSERVED))
        users = [frame for frame in frames if frame[3] == "user"]
        shorter = observation(kind, users[-1:] or frames[:1], None, *rest)
        amount = counters.pop(key)
        counters[shorter] = counters.get(shorter, 0) + amount
    # The few counts of facts are small beside any time, and must outlast the times.
    observed = sorted(split_observed(counters)[1], key=lambda k: (counters[k] < 1000, counters[k]))
    for key in observed[: -3 * _MOST_OBSERVATIONS // 4]:
        del counters[key]
