"""Detecting a dataset that answers one index with another's sample, as many do on a bad file."""

import sys
from collections.abc import Callable, Sequence
from itertools import takewhile
from numbers import Integral
from operator import attrgetter
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from harness.adapters.base import LoaderAdapter
from harness.adapters.batch_contents import content_hash, label_hash
from harness.evidence.epoch_log import (
    DETAILED_SAMPLES,
    Column,
    EpochLog,
    concatenate,
    is_in,
    key_kind_of,
    split_repeats,
)
from harness.evidence.samples import Swaps
from harness.loading.plan import Ids
from harness.system.user_code import is_library
from harness.tasks.audit.recording import TimeBudget
from harness.verdicts.expected import SET_ID_KEY

_MAX_SUSPECTS = 400
_STABILITY_SAMPLES = 20  # that are read again, to see whether a hash stays the same
_STABLE_SHARE = 0.9


class _Hash(NamedTuple):
    """One way to hash a sample, and where a log keeps such hashes."""

    of_sample: Callable[[Any], int]
    column: Callable[[EpochLog], Column]


_CONTENT = _Hash(content_hash, attrgetter("content_hashes"))
_LABELS = _Hash(label_hash, attrgetter("label_hashes"))  # mostly survives random augmentation


class _Reread(NamedTuple):
    """What happened when a sample was read again."""

    hash: int | None  # None if reading failed
    caught: str | None = None  # the first exception that the user's code caught, and where
    moved: bool = False  # it went on to another index: by calling itself, or in a loop

    @property
    def took_fallback(self) -> bool:
        return bool(self.caught) or self.moved


def find_swaps(logs: Sequence[EpochLog], adapter: LoaderAdapter, budget: TimeBudget) -> Swaps:
    """Return the indices whose samples were swapped.

    The suspects are indices that gave equal samples. The data may really hold such twins, so each
    is read again, while the user's code is watched.
    """
    if key_kind_of(logs) != "index" or not any(len(log.content_hashes) for log in logs):
        return Swaps()
    by_content = _is_stable(adapter, logs[0], _CONTENT)
    hashing = _CONTENT if by_content else _LABELS
    suspects, hashes = _indices_with_equal_hashes(logs, hashing)
    mostly_alike = 2 * len(suspects) > min(_MAX_SUSPECTS, sum(len(log.keys) for log in logs))
    if not by_content and (mostly_alike or not _is_stable(adapter, logs[0], _LABELS)):
        return _watch_for_fallbacks(logs, adapter, budget)
    if not len(suspects):
        return Swaps() if by_content else _watch_for_fallbacks(logs, adapter, budget, warn=False)

    # Some code catches an exception for every sample, and then that shows nothing.
    controls = np.setdiff1d(logs[0].keys.load(2 * _MAX_SUSPECTS), suspects)[:3].tolist()
    fallback_is_usual = bool(controls) and all(
        _reread(adapter, index, hashing).took_fallback for index in controls
    )
    swapped = {}
    for index, logged_hash in zip(suspects.tolist(), hashes.tolist(), strict=True):
        budget.report(None)
        reread = _reread(adapter, index, hashing)
        if (reread.took_fallback and not fallback_is_usual) or reread.hash != logged_hash:
            swapped[index] = reread
    if swapped:
        return _swaps_of(swapped, may_be_more=len(suspects) == _MAX_SUSPECTS)
    if not by_content:
        return _watch_for_fallbacks(logs, adapter, budget, warn=False)
    first, second = suspects[hashes == hashes[0]][:2]
    return Swaps(
        doubt=f"Indices {first} and {second} give equal content, which may be the data's own or a "
        f"swapped sample. {SET_ID_KEY}"
    )


def _swaps_of(swapped: dict[int, _Reread], may_be_more: bool) -> Swaps:
    caught = (f"{each.caught}, for index {i}" for i, each in sorted(swapped.items()) if each.caught)
    return Swaps(list(swapped), may_be_more, next(caught, None))


def _watch_for_fallbacks(
    logs: Sequence[EpochLog], adapter: LoaderAdapter, budget: TimeBudget, warn: bool = True
) -> Swaps:
    """Look for swaps where samples are random, so that no hash points to a suspect.

    This reads indices from all over the dataset, and notes those that the code treats differently.
    """
    delivered = np.unique(np.concatenate([log.keys.load(DETAILED_SAMPLES) for log in logs]))
    indices = np.random.default_rng(0).permutation(delivered)[:_MAX_SUSPECTS].tolist()
    rereads = {
        index: _reread(adapter, index, _LABELS)
        for index in takewhile(lambda _: not budget.is_spent(), indices)
    }
    # What the code does for every index is no fallback.
    moved = {index: each for index, each in rereads.items() if each.moved}
    if 0 < len(moved) < len(rereads):
        return _swaps_of(moved, may_be_more=len(rereads) < len(delivered))
    caught = [index for index, each in rereads.items() if each.caught]
    if 0 < len(caught) < len(rereads):
        return Swaps(
            doubt=f"The dataset catches an exception for {len(caught):,} of {len(rereads):,} "
            f"indices, such as {caught[0]}, and may give another sample then. {SET_ID_KEY}"
        )
    if not warn:
        return Swaps()
    if all(each.hash is None for each in rereads.values()):
        return Swaps(doubt=f"Samples are random, and none could be read again. {SET_ID_KEY}")
    return Swaps(
        warning=f"Samples are random in content, so only the code's path for {len(rereads):,} of "
        f"them was checked for swapping in another. {SET_ID_KEY}"
    )


def _is_stable(adapter: LoaderAdapter, log: EpochLog, hashing: _Hash) -> bool:
    """Return whether the first samples, read again, mostly have the hashes that were logged."""
    indices = log.keys.load(_STABILITY_SAMPLES).tolist()
    hashes = hashing.column(log).load(_STABILITY_SAMPLES).tolist()
    matches = [
        _reread(adapter, index, hashing).hash == logged_hash
        for index, logged_hash in zip(indices, hashes, strict=False)
    ]
    return sum(matches) >= _STABLE_SHARE * len(matches)


def _indices_with_equal_hashes(logs: Sequence[EpochLog], hashing: _Hash) -> tuple[Ids, Ids]:
    """Return some indices whose hash another index has too, and their hashes."""
    repeated = np.unique(
        split_repeats(concatenate(map(hashing.column, logs))).repeats[:DETAILED_SAMPLES]
    )
    pairs = []
    for log in logs:
        hashes = hashing.column(log).load()
        positions = np.flatnonzero(is_in(hashes, repeated))[:DETAILED_SAMPLES]
        pairs.append(np.stack([hashes[positions], log.keys.load()[positions]]))
    # An index that merely came twice leaves one pair here, and so is no suspect.
    hashes, indices = np.unique(np.concatenate(pairs, axis=1), axis=1)
    is_shared = is_in(hashes, split_repeats(hashes.copy()).repeats)
    return indices[is_shared][:_MAX_SUSPECTS], hashes[is_shared][:_MAX_SUSPECTS]


def _reread(adapter: LoaderAdapter, index: int, hashing: _Hash) -> _Reread:
    """Read a sample in this process, while tracing the user's code."""
    caught: str | None = None
    moved = False
    calls: list[tuple[object, Any]] = []  # of each __getitem__ in progress: whose, and its index

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal caught, moved
        code = frame.f_code
        if is_library(code.co_filename):
            return None
        frame.f_trace_lines = False
        if event == "exception":
            if not caught and not issubclass(argument[0], StopIteration | GeneratorExit):
                caught = f"{argument[0].__name__} at {Path(code.co_filename).name}:{frame.f_lineno}"
        elif code.co_name == "__getitem__" and code.co_argcount > 1:
            dataset, asked = (frame.f_locals.get(name) for name in code.co_varnames[:2])
            if event == "call":
                moved |= any(whose == (code, id(dataset)) for whose, _ in calls)
                calls.append(((code, id(dataset)), asked))
            elif event == "return" and calls:
                # Without an exception, a new index may just be the data's own mapping.
                moved |= bool(caught) and isinstance(asked, Integral) and asked != calls[-1][1]
                calls.pop()
        return trace

    if adapter.dataset is None:
        return _Reread(None)
    previous_trace = sys.gettrace()
    sys.settrace(trace)
    try:
        sample = adapter.dataset.read_sample(index)
    except Exception:  # it may work only in a worker
        return _Reread(None)
    finally:
        sys.settrace(previous_trace)
    return _Reread(hashing.of_sample(sample), caught, moved)
