"""Guessing the number of samples in a user's batch. This does not import torch."""

import numbers
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from harness.loading.batch_tree import DEEPEST, is_sequence, named_fields

_ENOUGH_AGREEMENTS = 4
MOST_VIEWS = 3  # a longer list of like items holds samples, and not views of one batch


def count_samples(batch: Any) -> int:
    """Guess the number of samples as the length that most fields have, or 1 if none has any."""
    if hasattr(type(batch), "num_graphs"):  # PyG joins its graphs' nodes along the first axis
        return int(batch.num_graphs)
    votes = size_votes(batch, {})
    return max(votes, key=votes.__getitem__, default=1)


class SizeGuesser:
    """Does `count_samples` for one loader's batches, at a fraction of the cost.

    Once the first field has given the answer a few times running, only that field is looked at.
    """

    def __init__(self) -> None:
        self._agreements = 0

    def __call__(self, batch: Any) -> int:
        first = batch
        if type(batch) in (tuple, list, dict):
            first = next(iter(batch.values() if type(batch) is dict else batch), None)
        rows = length_of(first) if getattr(first, "ndim", 0) else None
        if rows is not None and self._agreements >= _ENOUGH_AGREEMENTS:
            return rows
        samples = count_samples(batch)
        self._agreements = self._agreements + 1 if samples == rows else 0
        return samples


def size_votes(
    value: Any, known: dict[int, tuple[Any, dict[int, float]]], depth: int = 0
) -> dict[int, float]:
    """Return the votes for each batch size. A field has one, which an ambiguous list splits.

    `known` has the containers met so far, by id, so that a parent link is not followed for ever.
    """
    if (fields := named_fields(value)) is None and not is_sequence(value):
        return {length_of(value): 1} if getattr(value, "ndim", 0) else {}
    if id(value) not in known:
        known[id(value)] = value, {}
        items = list(value if fields is None else fields.values())
        inner = [size_votes(item, known, depth + 1) for item in items] if depth < DEEPEST else []
        known[id(value)] = value, _joint_votes(items, inner, is_list=fields is None)
    return known[id(value)][1]


def _joint_votes(
    items: list[Any], inner: list[dict[int, float]], is_list: bool
) -> dict[int, float]:
    """Return a container's votes, given those of its items."""
    if is_list and are_alike(items):
        lengths = {max(each, key=each.__getitem__, default=None) for each in inner}
        if len(lengths) != 1 or (length := lengths.pop()) is None or length == len(items):
            return {len(items): 1}
        # The list holds either samples, or views of one batch. Any other field breaks the tie.
        share = 0.45 if len(items) <= MOST_VIEWS else 0.55
        return {len(items): share, length: 1 - share}
    if is_list and any(map(_is_number, items)):
        return {1: 1}  # as in (image, 3)
    votes: dict[int, float] = defaultdict(float)
    for item_votes in inner:
        for length, share in item_votes.items():
            votes[length] += share
    return votes


def are_alike(items: Sequence[Any]) -> bool:
    """Say whether items have one type and rank, as samples do and [images, labels] do not."""

    def kind(item: Any) -> Any:
        if isinstance(item, Mapping):
            return tuple(item)
        if isinstance(item, list | tuple):
            return list, type(item[0]) if item else None
        return type(item), getattr(item, "dtype", None), getattr(item, "ndim", None)

    return len(set(map(kind, items)) - {(list, None), kind(None)}) <= 1


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number) or getattr(value, "ndim", None) == 0


def length_of(column: Any) -> int:
    is_nested = getattr(column, "is_nested", False)  # such a tensor has no `len`
    if hasattr(column, "tocsr"):  # nor has SciPy's sparse matrix
        return int(column.shape[0])
    return int(column.size(0)) if is_nested else len(column)
