"""Follows a few samples call by call, to learn what a sampled stack can't show.

That is the size which goes into and out of each transform, the pictures that are decoded and
resized, and the functions that hold a video. Following slows Python down, so it gives no times.
"""

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from harness.adapters.batch_contents import arrays_in, is_array
from harness.system import profile, usage
from harness.system.signal_handlers import is_from_signal_handler, suppress_ours
from harness.system.stack_sampler import frames_below
from harness.system.transform_names import CALL_NAMES, transform_in

_MOST_EVENTS = 10_000
_LONGEST_NS = 3 * 10**8  # of a stream, in which the end of a sample can't be seen
_RESIZERS = {"resize", "interpolate"}
_TORCHVISION_DECODERS = {"decode_image", "decode_jpeg", "decode_png", "decode_webp"}
_VIDEO_TYPES = ("av.container", "decord.", "torchcodec.", "cv2.VideoCapture")
_NO_VIDEOS = ("PIL.", "torch.", "numpy.", "harness.")  # these modules are not searched for one
_JPEG_SUFFIXES, _JPEG_START = (".jpg", ".jpeg"), b"\xff\xd8"


def note(kind: str, *facts: Any) -> None:
    usage.count(profile.observation(kind, *facts))


@contextmanager
def following_one_sample() -> Iterator[None]:
    """Follow this thread's calls until a sample has been read, unless a profiler is attached."""
    if sys.getprofile() is not None:
        yield
        return
    follower = _Follower(sys._getframe(2))
    try:
        follower.start()
        yield
    finally:
        follower.stop()


class _Follower:
    def __init__(self, root: FrameType) -> None:
        self._root, self._thread = root, threading.get_ident()
        self._events_left, self._until_ns = _MOST_EVENTS, time.perf_counter_ns() + _LONGEST_NS
        self._sample_frame: FrameType | None = None
        self._on_return: dict[FrameType, Callable[[Any], None]] = {}
        self._replaced: dict[str, Any] = {}  # OpenCV's functions
        self._is_on = False

    def start(self) -> None:
        # Python is told of a native call, but not of its arguments and result.
        if cv2 := sys.modules.get("cv2"):
            for name in vars(cv2).keys() & {"imread", "imdecode", "resize"}:
                self._replaced[name] = function = getattr(cv2, name)
                setattr(cv2, name, self._observed(name, function))
        self._is_on = True
        profile.set_paused(True)
        sys.setprofile(self._on_event)

    def stop(self) -> None:
        if self._is_on:
            self._is_on = False
            sys.setprofile(None)
            profile.set_paused(False)
            for name, function in self._replaced.items():
                setattr(sys.modules["cv2"], name, function)
            self._on_return.clear()
            self._sample_frame = None

    def _on_event(self, frame: FrameType, event: str, value: Any) -> None:
        module = str(frame.f_globals.get("__name__"))
        self._events_left -= not module.startswith("PIL.")  # it reads a PNG in many small pieces
        try:
            if event == "call":
                self._on_call(frame, module)
            elif event == "return":
                if callback := self._on_return.pop(frame, None):
                    callback(value)
                if not module.startswith(_NO_VIDEOS):
                    _note_video(frame)
        except Exception as error:  # the user's objects may raise anything
            if is_from_signal_handler(error):
                raise
        is_done = event == "return" and frame is self._sample_frame
        is_late = self._sample_frame is None and time.perf_counter_ns() > self._until_ns
        if is_done or is_late or self._events_left < 0:
            self.stop()

    def _on_call(self, frame: FrameType, module: str) -> None:
        name = frame.f_code.co_name
        if module.startswith("harness."):
            if frame.f_code in profile.collating:
                self.stop()
        elif name == "__getitem__" and self._sample_frame is None:
            self._sample_frame, self._on_return[frame] = frame, _note_sample
        elif name == "load" and module == "PIL.ImageFile":
            _note_pillow_decoding(_arguments(frame)[0])
        elif name in _TORCHVISION_DECODERS and module.startswith("torchvision."):
            self._on_return[frame] = lambda made: _note_decoding("torchvision", made, None, 0)
        elif name == "crop" and module == "PIL.Image":
            given = _arguments(frame)[0].size
            self._on_return[frame] = lambda made: note("cropped", *given, *made.size)
        elif name in _RESIZERS and (before := _picture_size(_arguments(frame)[0])):
            if module == "PIL.Image" and (box := frame.f_locals.get("box")):
                before = round(box[2] - box[0]), round(box[3] - box[1])
            self._on_return[frame] = lambda made: _note_resizing(before, made)
        elif name in CALL_NAMES or (frame.f_back and frame.f_back.f_code.co_name in CALL_NAMES):
            transform, its_frame = transform_in(frames_below(self._root, frame))
            if its_frame is frame:
                given = _size(_arguments(frame)[name in CALL_NAMES :])
                self._on_return[frame] = lambda made: note("sizes", transform, given, _size(made))

    def _observed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def observed(*args: Any, **kwargs: Any) -> Any:
            made = function(*args, **kwargs)
            if self._is_on and args and threading.get_ident() == self._thread:
                with suppress_ours(OSError, TypeError, ValueError, AttributeError):
                    _note_opencv(name, args[0], made)
            return made

        return observed


def _arguments(frame: FrameType) -> list[Any]:
    code = frame.f_code
    starred = bool(code.co_flags & 0x04) + bool(code.co_flags & 0x08)  # *args and **kwargs
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]
    return [frame.f_locals.get(name) for name in names]


def _is_pillow(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def _picture_size(value: Any) -> tuple[int, int] | None:
    """Return the width and height of a picture, with its channels first or last."""
    if _is_pillow(value):
        return value.width, value.height
    if not is_array(value) or value.ndim < 2:
        return None
    shape = value.shape[:-1] if value.ndim > 2 and value.shape[-1] <= 4 else value.shape
    return int(shape[-1]), int(shape[-2])


def _pictures_and_arrays(value: Any) -> list[Any]:
    """Return the pictures and arrays near the top of a value."""
    waiting = [(value, 0)]
    for each, depth in waiting:
        if depth < 3 and isinstance(each, dict | list | tuple):
            parts = list(dict.values(each)) if isinstance(each, dict) else each
            waiting += [(part, depth + 1) for part in parts[:16]]
    return [each for each, _ in waiting if _is_pillow(each) or is_array(each)]


def _size(value: Any) -> str | None:
    """Describe the largest picture or array in a value."""
    found = [
        (len(each.getbands()) * each.width * each.height, f"{each.width}×{each.height}")
        if _is_pillow(each)
        else (math.prod(each.shape), f"{str(each.dtype).removeprefix('torch.')}{list(each.shape)}")
        for each in _pictures_and_arrays(value)
    ]
    return max(found)[1] if found else None


def _note_sample(sample: Any) -> None:
    if sizes := list(filter(None, map(_picture_size, _pictures_and_arrays(sample)))):
        note("kept", max(map(math.prod, sizes)))


def _note_decoding(library: str, picture: Any, is_jpeg: bool | None, file_bytes: int) -> None:
    if size := _picture_size(picture):
        note("decoded", library, *size, bool(is_jpeg), file_bytes)


def _note_pillow_decoding(image: Any) -> None:
    if image.tile:  # or it has been decoded
        file = image.fp
        size = len(file.getvalue()) if hasattr(file, "getvalue") else 0
        with suppress_ours(OSError, AttributeError):
            size = size or os.fstat(file.fileno()).st_size
        _note_decoding("Pillow", image, image.format in ("JPEG", "MPO"), size)


def _note_resizing(before: tuple[int, int] | None, made: Any) -> None:
    if before and (after := _picture_size(made)):
        note("resized", *before, *after)


def _note_opencv(name: str, given: Any, made: Any) -> None:
    if name == "resize":
        _note_resizing(_picture_size(given), made)
    elif name == "imdecode":
        _note_decoding("OpenCV", made, bytes(given.ravel()[:2]) == _JPEG_START, given.nbytes)
    else:
        is_jpeg = str(given).lower().endswith(_JPEG_SUFFIXES)
        _note_decoding("OpenCV", made, is_jpeg, os.stat(given).st_size)


def _note_video(frame: FrameType) -> None:
    """Note a function that returns with a video among its variables."""
    if any(name in sys.modules for name in ("av", "decord", "torchcodec", "cv2")):
        for value in frame.f_locals.values():
            if f"{type(value).__module__}.{type(value).__name__}".startswith(_VIDEO_TYPES):
                code = frame.f_code
                name = getattr(code, "co_qualname", code.co_name)
                note("video", os.path.abspath(code.co_filename), name)
                return


def note_batch(batch: Any) -> None:
    """Note a batch's bytes, its number of arrays, and how much of it is pictures of floats."""
    arrays = arrays_in(batch)
    floats = [each for each in arrays if each.ndim > 3 and "float" in str(each.dtype)]
    pixels = sum(each.nbytes // each.itemsize for each in floats)
    dtype = str(max(arrays, key=lambda each: each.nbytes).dtype) if arrays else ""
    size = sum(each.nbytes for each in arrays)
    as_bytes = size - sum(each.nbytes for each in floats) + pixels
    note("batch", size, as_bytes, len(arrays), dtype.removeprefix("torch."))


class ThreadPools:
    """Measures the native threads of a worker, such as OpenMP's and OpenCV's. Only Linux says."""

    def __init__(self) -> None:
        self._last: Mapping[int, tuple[int, int]] = {}
        self._last_ns = 0

    def note(self) -> None:
        """Note how many threads have worked since the last call, and how much."""
        pythons = {thread.native_id for thread in threading.enumerate()} - {os.getpid()}
        now, now_ns = {}, time.perf_counter_ns()
        with suppress_ours(OSError, ValueError):
            for thread in set(map(int, os.listdir("/proc/self/task"))) - pythons:
                ran, queued, _ = Path(f"/proc/self/task/{thread}/schedstat").read_bytes().split()
                now[thread] = int(ran), int(queued)
        last, wall_ns = self._last, now_ns - self._last_ns
        self._last, self._last_ns = now, now_ns
        if not last or os.getpid() not in now:
            return
        used = {
            thread: (ran - last.get(thread, (0, 0))[0], queued - last.get(thread, (0, 0))[1])
            for thread, (ran, queued) in now.items()
        }
        own_ns, all_ns = used[os.getpid()][0], sum(ran for ran, _ in used.values())
        active = sum(ran > own_ns / 200 for ran, _ in used.values())
        if all_ns > 1.2 * own_ns:
            runnable = round(sum(map(sum, used.values())) / wall_ns, 1)
            opencv = getattr(sys.modules.get("cv2"), "getNumThreads", int)()
            note("threads", active, runnable, torch.get_num_threads(), opencv)
