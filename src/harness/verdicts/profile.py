"""Turns a loader's sampled stacks into its time by line, by transform and by function.

The stacks give the shares, and the timers give the whole, which is a sample's time in a worker.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

from harness.evidence.profile import Frame, Profile, Stack
from harness.results.details import CallTime, LineTime, ProfiledFunction, TransformTime

READ, DECODE, COLLATE, COLLECTION = "read", "decode", "collate", "garbage collection"

_LEAST_LOOKS = 20  # with fewer, a share could be off by a third
_LISTED, _LEAST_SHARE = 20, 0.002
_MOST_CALLS = 150
_READERS = {"read", "readinto", "pread", "open", "fromfile", "read_file", "read_bytes", "recv_into"}
_DECODERS = {"imread", "imdecode", "decode_jpeg", "decode_png", "decode_image", "decode_webp"}
_DECODING_FILES = ("PIL/ImageFile.py", "torchvision/io/", "torchcodec/", "decord/", "soundfile.py")
# Calls that a function which holds a video makes on it. Iterating over its frames calls nothing.
_VIDEO_CALLS = {"open", "close", "seek", "decode", "demux", "next", "read", "grab", "retrieve"} | {
    *("set", "release", "to_ndarray", "to_image", "to_rgb", "reformat", "VideoCapture", "list", "")
}
_TORCHS_COLLATE = "torch/utils/data/_utils/collate.py"


class Spot(NamedTuple):
    """A stack, with what it counts for."""

    stack: Stack
    ms: float  # for one sample
    line: Frame | None
    row: str | None  # its transform, or one of READ, DECODE, COLLATE and COLLECTION
    is_blocked: bool
    is_video: bool

    def is_in(self, *files: str) -> bool:
        """Say whether any of its frames is in one of these files or folders of a library."""
        return any(f.owner != "user" and f.file.startswith(files) for f in self.stack.frames)

    @property
    def is_converting(self) -> bool:
        """Whether Pillow is converting a picture that it has already decoded."""
        functions = [f.function for f in self.stack.frames if f.file == "PIL/Image.py"]
        return any(name.endswith("convert") for name in functions) and not self.is_in(
            *_DECODING_FILES
        )

    @property
    def is_default_collate(self) -> bool:
        return self.is_in(_TORCHS_COLLATE)


class CodeTimes:
    """Where a sample's time goes in a loader's code. It is empty if too little was seen."""

    def __init__(
        self, profile: Profile, sample_ms: float, idle_ms: float, blocked_ms: float
    ) -> None:
        """In `idle_ms` of a sample's time its thread waited, and in `blocked_ms` all did."""
        self.profile, self.sample_ms = profile, sample_ms
        stacks = profile.stacks if profile.looks >= _LEAST_LOOKS and sample_ms else []
        # A thread that waits for other threads to compute reads nothing.
        idle = [stack for stack in stacks if stack.state == "blocked"]
        outside_collate = sum(s.ns for s in idle if not s.is_collating) / sum(
            [1, *(s.ns for s in idle)]
        )
        self._waits_for_threads = (
            bool(profile.threads) or 2 * blocked_ms < outside_collate * idle_ms
        )
        self.spots = []
        # Running and blocked stacks are sampled apart, so each kind shares its own time.
        for is_idle, ms in ((False, sample_ms - idle_ms), (True, idle_ms)):
            alike = [stack for stack in stacks if (stack.state == "blocked") == is_idle]
            all_ns = sum(stack.ns for stack in alike)
            self.spots += [self._spot(stack, ms * stack.ns / all_ns) for stack in alike if ms > 0]

    def _spot(self, stack: Stack, ms: float) -> Spot:
        is_blocked = stack.state == "blocked" and not self._waits_for_threads
        is_video = self._is_video(stack)
        spot = Spot(stack, ms, _line_of(stack), stack.transform, is_blocked, is_video)
        if stack.state == "gc":
            return spot._replace(row=COLLECTION)
        if is_video or stack.callee in _DECODERS or spot.is_in(*_DECODING_FILES):
            is_reading = is_blocked or (stack.callee in _READERS and not is_video)
            return spot._replace(row=READ if is_reading else DECODE)
        if stack.transform is None and spot.is_converting:
            return spot._replace(row=DECODE)
        if stack.is_collating:
            return spot._replace(row=COLLATE)
        if stack.callee in _READERS or (is_blocked and stack.transform is None):
            return spot._replace(row=READ)
        return spot

    def _is_video(self, stack: Stack) -> bool:
        files = [frame.file for frame in stack.frames if frame.owner == "library"]
        if any(file.startswith(("torchcodec/", "decord/", "torchvision/io/vid")) for file in files):
            return True
        if not stack.frames or stack.callee not in _VIDEO_CALLS:
            return False
        last = stack.frames[-1]  # perhaps a comprehension, which is a function of its own
        return (last.path, last.function.split(".<locals>.<")[0]) in self.profile.video_functions

    def where(self, test: Callable[[Spot], object]) -> list[Spot]:
        return [spot for spot in self.spots if test(spot)]

    @cached_property
    def lines(self) -> list[LineTime]:
        return [
            LineTime(
                file=frame.file,
                line=frame.line,
                ms=round(ms, 4),
                function=frame.function,
                code=self.profile.source.get((frame.path, frame.line)),
            )
            for frame, ms in by_line(self.spots).most_common(_LISTED)
            if ms >= _LEAST_SHARE * self.sample_ms
        ]

    @cached_property
    def transforms(self) -> list[TransformTime]:
        rows = []
        for name, ms in by_row(self.spots).most_common(_LISTED):
            size_in, size_out = self.profile.sizes.get(name, (None, None))
            if name == DECODE and (decoded := self.profile.costly_picture):
                size_out = f"{decoded.width}×{decoded.height}"
            rows.append(
                TransformTime(name=name, ms=round(ms, 4), size_in=size_in, size_out=size_out)
            )
        return rows

    @cached_property
    def call_tree(self) -> list[CallTime]:
        """The calls with the most time. Each is followed by those that it makes, slowest first."""
        times: Counter[tuple[tuple[str, str, int | None], ...]] = Counter()
        for spot in self.spots:
            calls = tuple(
                (frame.function, frame.file, frame.line if frame.owner == "user" else None)
                for frame in spot.stack.frames
            )
            times.update({calls[: depth + 1]: spot.ms for depth in range(len(calls))})
        # A caller has at least its callee's time and was counted first, so it is kept too.
        places = {
            path: place
            for place, (path, ms) in enumerate(times.most_common(_MOST_CALLS))
            if ms >= _LEAST_SHARE * self.sample_ms
        }
        tree = []
        for path in sorted(places, key=lambda p: [places[p[: n + 1]] for n in range(len(p))]):
            (function, file, line), ms = path[-1], round(times[path], 4)
            tree.append(
                CallTime(depth=len(path) - 1, function=function, file=file, line=line, ms=ms)
            )
        return tree

    @cached_property
    def functions(self) -> list[ProfiledFunction]:
        """The functions with the most time of their own, each with its slowest line."""
        own: dict[tuple[str, str], Counter[int]] = {}
        for spot in self.where(lambda spot: spot.stack.frames):
            last = spot.stack.frames[-1]
            own.setdefault((last.function, last.file), Counter()).update({last.line: spot.ms})
        ranked = sorted(own.items(), key=lambda item: -item[1].total())[: _LISTED // 2]
        return [
            ProfiledFunction(
                function=f"{name} ({'/'.join(file.split('/')[-2:])}:{lines.most_common(1)[0][0]})",
                share=lines.total() / self.sample_ms,
            )
            for (name, file), lines in ranked
        ]


def total_ms(spots: Iterable[Spot]) -> float:
    return sum(spot.ms for spot in spots)


def by_line(spots: Iterable[Spot]) -> "Counter[Frame]":
    """Return the time of each line. A comprehension's time counts for the line that holds it."""
    firsts: dict[tuple[str, int], Frame] = {}
    times: Counter[Frame] = Counter()
    for spot in spots:
        if line := spot.line:
            times.update({firsts.setdefault((line.path, line.line), line): spot.ms})
    return times


def by_row(spots: Iterable[Spot]) -> "Counter[str]":
    times: Counter[str] = Counter()
    for spot in spots:
        if spot.row:
            times.update({spot.row: spot.ms})
    return times


def place_of(spots: Iterable[Spot]) -> str | None:
    """Return the line at which most of these spots' time went."""
    slowest = by_line(spots).most_common(1)
    return slowest[0][0].place if slowest else None


def _line_of(stack: Stack) -> Frame | None:
    """Return the user's innermost line or, for a library's dataset, that library's."""
    if users := [frame for frame in stack.frames if frame.owner == "user"]:
        return users[-1]
    if not stack.frames or any(frame.owner == "harness" for frame in stack.frames):
        return None
    packages = [frame.file.partition("/")[0] for frame in stack.frames]
    # Torch's own wrappers, such as Subset, only pass the index on.
    package = next((name for name in packages if name != "torch"), "torch")
    if stack.frames[0].file == _TORCHS_COLLATE:
        return None
    return [f for f, name in zip(stack.frames, packages, strict=True) if name == package][-1]
