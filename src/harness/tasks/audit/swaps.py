"""A dataset that answers one index with another's sample, as many do when a file is bad."""

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from harness.adapters.base import LoaderAdapter
from harness.adapters.hashes import content_hash, label_hash
from harness.loading.plan import Ids
from harness.results.record import Finding
from harness.system.user_code import is_library
from harness.tasks.audit.column import joined
from harness.tasks.audit.findings import finding
from harness.tasks.audit.keys import among, counted
from harness.tasks.audit.ledger import HEAD, EpochLog

_EXAMINED = 400
_MOSTLY = 0.9


class Swaps(NamedTuple):
    findings: Sequence[Finding] = ()
    doubt: str | None = None
    caveat: str | None = None


def find_swaps(ledgers: Sequence[EpochLog], adapter: LoaderAdapter) -> Swaps:
    """Equal content under two indices may be the data's own, so each is read again and watched."""
    if not any(len(ledger.contents) for ledger in ledgers):
        return Swaps()
    by_content = _is_stable(adapter, ledgers[0], "contents")
    column = "contents" if by_content else "tags"
    indices, prints = _twins(ledgers, column)
    mostly_alike = 2 * len(indices) > min(_EXAMINED, sum(len(own.keys) for own in ledgers))
    if not by_content and (mostly_alike or not _is_stable(adapter, ledgers[0], column)):
        return Swaps(
            caveat="Samples are random in content, so one swapped in for another wouldn't show. "
            "data.id_key would show it."
        )
    if not len(indices):
        return Swaps()
    others = np.setdiff1d(ledgers[0].keys.load(2 * _EXAMINED), indices)[:3].tolist()
    routine = others and all(_reread(adapter, index, column)[1] for index in others)
    swapped = []
    for index, recorded in zip(indices.tolist(), prints.tolist(), strict=True):
        again, stumbled = _reread(adapter, index, column)
        if (stumbled and not routine) or again != recorded:
            swapped.append(index)
    if swapped:
        return Swaps(_findings(swapped, len(indices) == _EXAMINED, ledgers))
    if not by_content:
        return Swaps()
    first, second = indices[prints == prints[0]][:2]
    return Swaps(
        doubt=f"Indices {first} and {second} give equal content, which may be the data's own or a "
        "swapped sample. Set data.id_key to where a batch holds its ids."
    )


def _is_stable(adapter: LoaderAdapter, ledger: EpochLog, column: str) -> bool:
    pairs = list(
        zip(ledger.keys.load(20).tolist(), getattr(ledger, column).load(20).tolist(), strict=False)
    )
    same = sum(_reread(adapter, index, column)[0] == recorded for index, recorded in pairs)
    return same >= _MOSTLY * len(pairs)


def _twins(ledgers: Sequence[EpochLog], column: str) -> tuple[Ids, Ids]:
    """Some indices whose print another index has too, and those prints."""
    shared = np.unique(counted(joined(getattr(own, column) for own in ledgers)).extra[:HEAD])
    parts = [np.empty((2, 0), np.int64)]
    for ledger in ledgers:
        prints = getattr(ledger, column).load()
        places = np.flatnonzero(among(prints, shared))[:HEAD]
        parts.append(np.stack([prints[places], ledger.keys.load()[places]]))
    prints, indices = np.unique(np.concatenate(parts, axis=1), axis=1)
    twinned = among(prints, counted(prints.copy()).extra)
    return indices[twinned][:_EXAMINED], prints[twinned][:_EXAMINED]


def _reread(adapter: LoaderAdapter, index: int, column: str) -> tuple[int | None, bool]:
    """Its print, and whether the user's code met an exception or asked itself for another."""
    stumbled, active = False, list[object]()

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal stumbled
        if is_library(frame.f_code.co_filename):
            return None
        if frame.f_code.co_name == "__getitem__" and event in ("call", "return"):
            own = frame.f_code, id(frame.f_locals.get("self"))
            stumbled |= event == "call" and own in active
            active[:] = [*active, own] if event == "call" else active[:-1]
        stumbled |= event == "exception" and not issubclass(
            argument[0], StopIteration | GeneratorExit
        )
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        sample = adapter.read_sample(index)
    except Exception:  # it may work only in a worker
        return None, False
    finally:
        sys.settrace(before)
    return (content_hash if column == "contents" else label_hash)(sample), stumbled


def _findings(swapped: list[int], at_least: bool, ledgers: Sequence[EpochLog]) -> list[Finding]:
    count = f"{'At least ' * at_least}{len(swapped):,}"
    ranks = [own.rank for own in ledgers if among(own.keys.load(), np.sort(swapped)).any()]
    fix = "Let __getitem__ raise on a bad sample, and build the same dataset on every rank."
    wordings = {
        "duplicated": f"{count} indices were answered with another's sample, or a placeholder",
        "missing": f"{count} samples were never delivered, since others were swapped in",
    }
    examples = [f"index {index}" for index in sorted(swapped)]
    return [
        finding(kind, what, fix, fails=True, count=len(swapped), examples=examples, ranks=ranks)
        for kind, what in wordings.items()
    ]
