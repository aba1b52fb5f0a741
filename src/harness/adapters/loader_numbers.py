"""Numbering the DataLoaders of a script, in the order in which it first iterates them."""

import sys
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.utils.data import IterableDataset

from harness.adapters.config import parse_pick
from harness.adapters.loader_traits import batch_size_of, samplers_of
from harness.system.user_code import is_library


@dataclass
class NumberedLoader:
    """One loader of a script. It may be several objects in turn, if the script builds it anew."""

    number: int  # for `data.pick`
    kind: str  # the classes of its dataset and samplers, and its batch size: alike on all ranks
    dataset: str  # the name of its class
    size: int | None
    place: str  # the file and line at which the script first iterated it
    is_evaluation: bool  # gradients were off then
    latest: weakref.ref[Any]  # of the DataLoader objects
    latest_dataset_id: int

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
            if known.latest() is loader:
                return known
        dataset = loader.dataset
        classes = "/".join(type(part).__name__ for part in (dataset, *samplers_of(loader)))
        kind, size = f"{classes}/{batch_size_of(loader)}", _size_of(dataset)
        for known in self.loaders:
            is_rebuilt = known.latest() is None or known.latest_dataset_id == id(dataset)
            if is_rebuilt and (known.kind, known.size) == (kind, size):
                known.latest, known.latest_dataset_id = weakref.ref(loader), id(dataset)
                return known
        numbered = NumberedLoader(
            number=len(self.loaders),
            kind=kind,
            dataset=type(dataset).__name__,
            size=size,
            place=_place_in_script(),
            is_evaluation=not torch.is_grad_enabled(),
            latest=weakref.ref(loader),
            latest_dataset_id=id(dataset),
        )
        self.loaders.append(numbered)
        return numbered

    def is_picked(self, numbered: NumberedLoader) -> bool:
        if self._pick is not None:
            return self._pick in (numbered.number, numbered.place)
        return numbered is next((each for each in self.loaders if not each.is_evaluation), None)


def _size_of(dataset: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return None if isinstance(dataset, IterableDataset) else len(dataset)
    return None


def _place_in_script() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "a library"
