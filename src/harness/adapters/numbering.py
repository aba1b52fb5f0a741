"""Telling a script's DataLoaders apart, and giving each a number and a place for `data.pick`.

One loader may be several objects in turn, since many scripts build it anew in each epoch. Two
loaders may share a dataset, as training and validation often do.
"""

import itertools
import re
import sys
import traceback
import weakref
from dataclasses import dataclass
from inspect import getattr_static
from types import GetSetDescriptorType
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, Subset, SubsetRandomSampler

from harness.adapters.config import parse_pick
from harness.adapters.loader_settings import samplers_of
from harness.system.signal_handlers import suppress_ours
from harness.system.user_code import is_library, place_of, user_lines

_MOST_BUILT = 32
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z]|loader|set|dl|data)")
_VALIDATION = re.compile(r"(?<![a-z])(val|valid|validation|eval|test|dev|holdout)(?![a-z])")


class _Origin(NamedTuple):
    """Where and when a DataLoader was built."""

    lines: tuple[str, ...] = ()  # the user's, innermost first
    moment: int = -1
    is_copy: bool = False  # a library made it from the user's, and may keep it alive for ever


_moments = itertools.count()  # puts the building and the first use of all loaders in one order
_origins: dict[int, _Origin] = {}  # by the id of each live DataLoader
_built: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # by the same id


def note_building(loader: Any) -> None:
    """Note the origin of a DataLoader whose constructor is running."""
    origin = _Origin(user_lines(), next(_moments))
    # accelerate and Lightning replace the user's loader with a copy, which keeps its origin.
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        if not is_library(code.co_filename):
            break
        if "dataloader" in code.co_varnames[: code.co_argcount]:
            original = frame.f_locals.get("dataloader")
            original = getattr(original, "base_dataloader", original)
            origin = _origins.get(id(original), origin)._replace(is_copy=True)
    _origins[id(loader)], _built[id(loader)] = origin, loader
    weakref.finalize(loader, _origins.pop, id(loader), None)


def says_validation(names: str) -> bool:
    """Say whether the names by which a script knows a loader are those of a held-out split."""
    words = _WORD_START.sub("_", names).lower()
    return bool(_VALIDATION.search(words)) and "train" not in words


class BuiltLoader(NamedTuple):
    """A DataLoader that a script holds, and may not have iterated yet."""

    loader: Any
    place: str
    is_evaluation: bool  # it was iterated with gradients off
    names: str  # of the variables, attributes and keys that hold it


def _names_of_loaders() -> dict[int, str]:
    """Return the names under which the callers on this stack hold each DataLoader, by its id."""
    names = dict.fromkeys(list(_built), "")
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if is_library(frame.f_code.co_filename):
            continue
        for name, value in [*frame.f_locals.items(), *frame.f_globals.items()]:
            held = value if type(value) is dict else getattr_static(value, "__dict__", None)
            if isinstance(held, GetSetDescriptorType) and not isinstance(value, type):
                held = vars(value)
            parts = itertools.islice(held.items(), 200) if type(held) is dict else ()
            for key, each in [(name, value), *parts]:
                if id(each) in names:
                    names[id(each)] += f" {key}"
    return names


@dataclass(frozen=True)
class _Use:
    """The first iteration of one DataLoader object."""

    loader: weakref.ref[Any]
    origin: _Origin
    lines: tuple[str, ...]
    moment: int
    dataset_id: int
    subset: tuple[int, ...]  # its length and its first and last index, if it reads only a subset

    def replaces(self, old: "_Use") -> bool:
        """Say whether this object is the old one built anew, given that they are of one kind."""
        has_same_dataset = self.dataset_id == old.dataset_id
        is_alive = old.loader() is not None
        if is_alive and self.origin.moment != old.origin.moment:
            were_built_together = self.origin.moment < old.moment
            if were_built_together or not (has_same_dataset or self.origin.is_copy):
                return False
        if self.origin.lines == old.origin.lines:
            return self.subset[:1] == old.subset[:1]
        is_related = has_same_dataset or self.origin.lines[:1] == old.origin.lines[:1]
        return (
            is_related and self.subset == old.subset and (not is_alive or self.lines == old.lines)
        )


@dataclass
class NumberedLoader:
    """One loader of a script."""

    number: int  # for `data.pick`
    kind: str  # the classes of its dataset and samplers, and its batch size: alike on all ranks
    dataset: str  # the name of its class
    size: int | None
    place: str  # the user's line that built it, or the nearest that no earlier loader has
    iterated_at: str  # the user's line under which it was first iterated
    is_evaluation: bool  # gradients were off then
    latest: _Use

    def __str__(self) -> str:
        size = "" if self.size is None else f" of {self.size:,} samples"
        return f"{self.dataset}{size}, at {self.place}"


class LoaderNumbers:
    """Gives each loader its number, and knows which one `pick` means.

    Without a `pick`, that is the first one which is iterated with gradients on.
    """

    def __init__(self, pick: str | None) -> None:
        self.loaders: list[NumberedLoader] = []
        self._pick = parse_pick(pick)

    def find(self, loader: Any) -> NumberedLoader:
        """Return the entry of a DataLoader that is about to be iterated."""
        for known in self.loaders:
            if known.latest.loader() is loader:
                return known
        dataset = loader.dataset
        # A sampler that skips batches is only there for the epoch in which a job resumes.
        samplers = [each for each in samplers_of(loader) if not hasattr(each, "skip_batches")]
        classes = "/".join(type(part).__name__ for part in (dataset, *samplers))
        kind = f"{classes}/{getattr(next(iter(samplers), None), 'batch_size', None)}"
        size, is_evaluation = _size_of(dataset), not torch.is_grad_enabled()
        origin, subset = _origins.get(id(loader), _Origin()), _subset_of([dataset, *samplers])
        use = _Use(weakref.ref(loader), origin, user_lines(), next(_moments), id(dataset), subset)

        # Of several that it may replace, one that the same lines built comes first.
        for known in sorted(
            self.loaders, key=lambda each: each.latest.origin.lines != origin.lines
        ):
            is_alike = (known.kind, known.size, known.is_evaluation) == (kind, size, is_evaluation)
            if is_alike and use.replaces(known.latest):
                known.latest = use
                return known
        lines, taken = (*origin.lines, *use.lines), {known.place for known in self.loaders}
        numbered = NumberedLoader(
            number=len(self.loaders),
            kind=kind,
            dataset=type(dataset).__name__,
            size=size,
            place=next((line for line in lines if line not in taken), place_of(lines)),
            iterated_at=place_of(use.lines),
            is_evaluation=is_evaluation,
            latest=use,
        )
        self.loaders.append(numbered)
        return numbered

    def has_unused_loader(self) -> bool:
        """Say whether the script holds a DataLoader that it has yet to iterate."""
        used = {known.latest.origin.lines for known in self.loaders}
        held = _origins.copy().values()
        return len({each.moment for each in held}) > len(self.loaders) or any(
            each.lines not in used for each in held
        )

    def built_with(self, loader: Any) -> list[BuiltLoader]:
        """Return this loader and then the others that are alive, without a library's copies."""
        evaluated = {each.latest.origin.moment for each in self.loaders if each.is_evaluation}
        names = _names_of_loaders()
        found: dict[int, BuiltLoader] = {}  # by the moment of building, which a copy shares
        for each in [loader, *_built.values()]:
            origin = _origins.get(id(each), _Origin())
            built = BuiltLoader(each, place_of(origin.lines), origin.moment in evaluated, "")
            built = found.get(origin.moment, built)
            found[origin.moment] = built._replace(names=built.names + names.get(id(each), ""))
        return list(found.values())[:_MOST_BUILT]

    def is_picked(self, numbered: NumberedLoader) -> bool:
        if self._pick is not None:
            return self._pick in (numbered.number, numbered.place, numbered.iterated_at)
        return numbered is next((each for each in self.loaders if not each.is_evaluation), None)


def _size_of(dataset: Any) -> int | None:
    with suppress_ours(TypeError, NotImplementedError):
        return None if isinstance(dataset, IterableDataset) else len(dataset)
    return None


def _subset_of(parts: list[Any]) -> tuple[int, ...]:
    for part in reversed(parts):
        is_subset = isinstance(part, Subset | SubsetRandomSampler)
        indices = part.indices if is_subset else part
        is_list = is_subset or (part is not parts[0] and isinstance(part, list | range))
        if is_list and not getattr(indices, "is_cuda", False):
            with suppress_ours(TypeError, ValueError, LookupError):
                return len(indices), int(indices[0]), int(indices[-1])
    return ()
