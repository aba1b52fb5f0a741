"""Walking a user's batch or sample, whatever its structure. This does not import torch.

A container is a mapping, a list, a tuple, a deque, or an object with attributes, such as a named
tuple or a dataclass. Anything else is a leaf, and so are arrays, tensors and Pillow images. Only a
leaf's type is looked at, so the walk never loads a lazy image or waits for a GPU.
"""

import copy
import dataclasses
from collections import UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from functools import lru_cache
from numbers import Number
from os import PathLike
from types import FunctionType, MethodType, ModuleType
from typing import Any, Literal, TypeAlias

KeyPath: TypeAlias = tuple[Any, ...]  # the keys, indices and attribute names that lead to a value
_Kind: TypeAlias = Literal["mapping", "named tuple", "sequence", "object"]

DEEPEST = 32
# An object may link to a whole dataset, so only this many values are read under each attribute.
_MOST_UNDER_ATTRIBUTE = 100_000
_MOST_REVISITS = 100_000  # of shared containers, whose paths can multiply at every level
_LONG_LIST = 32
_LEAF_TYPES = (str, bytes, Number, Enum, PathLike, type, ModuleType, FunctionType, MethodType)


def leaves(
    batch: Any, is_leaf: Callable[[KeyPath, Any], bool] | None = None
) -> list[tuple[KeyPath, Any]]:
    """Return each leaf with its path, depth first. A container that `is_leaf` accepts is one too.

    A container that occurs twice is walked twice. Once a cycle has shown itself, as with parent
    links, each is walked only once. Whatever lies beyond the limits above is left out.
    """
    kind = _kind_of(type(batch))
    if kind is None:
        return [((), batch)]
    walk = _Walk(is_leaf)
    walk.enter((), batch, kind, False)
    return walk.leaves


class _Walk:
    def __init__(self, is_leaf: Callable[[KeyPath, Any], bool] | None) -> None:
        self.leaves: list[tuple[KeyPath, Any]] = []
        self._is_leaf = is_leaf
        self._seen: dict[int, Any] = {}  # it keeps the containers alive, so that no id is reused
        self._open: set[int] = set()  # the containers around the present one
        self._revisits_left = _MOST_REVISITS
        self._values_left = 0  # under the present attribute of the outermost object

    def enter(self, path: KeyPath, container: Any, kind: _Kind, is_in_object: bool) -> None:
        items = _items(container, kind)
        if items is None or (self._is_leaf and self._is_leaf(path, container)):
            self.leaves.append((path, container))
            return
        identity = id(container)
        if identity in self._seen:
            self._revisits_left = 0 if identity in self._open else self._revisits_left - 1
            if self._revisits_left <= 0:
                return
        if len(path) >= DEEPEST:
            return
        self._seen[identity] = container
        self._open.add(identity)
        for key, value in items:
            if is_in_object:
                self._values_left -= 1
                if self._values_left < 0:
                    break
            elif kind == "object":
                self._values_left = _MOST_UNDER_ATTRIBUTE
            if inner := _kind_of(type(value)):
                self.enter((*path, key), value, inner, is_in_object or kind == "object")
            else:
                self.leaves.append(((*path, key), value))
        self._open.remove(identity)


def leaves_of_type(types: type | tuple[type, ...], batch: Any) -> list[Any]:
    """Return the arrays or tensors of these types. Long lists of numbers or text are not read."""
    return [leaf for _, leaf in leaves(batch, _is_plain_list) if isinstance(leaf, types)]


def map_leaves(
    types: type | tuple[type, ...],
    function: Callable[[Any], Any],
    batch: Any,
    whole: tuple[type, ...] = (),
) -> Any:
    """Return the batch with `function` applied to its leaves of these types.

    The containers that hold one are copied and keep their classes. The batch itself is unchanged.
    A container of a class in `whole` counts as a leaf.
    """
    found = leaves(batch, lambda *at: isinstance(at[1], whole) or _is_passed_on_whole(*at))
    changes = [(path, function(leaf)) for path, leaf in found if isinstance(leaf, types)]
    return _rebuilt(batch, changes, 0) if changes else batch


def path_name(path: KeyPath) -> str:
    """Return a path as `data.id_key` spells it, such as "inputs.0.mask". The root's is empty."""
    return ".".join(map(str, path))


def named_fields(value: Any) -> Mapping[Any, Any] | None:
    """Return the fields of a mapping, a named tuple or an object, or None for anything else."""
    kind = _kind_of(type(value))
    if kind == "mapping":
        return value  # type: ignore[no-any-return]
    if kind == "named tuple":
        return dict(zip(value._fields, value, strict=True))
    return _attributes(value) if kind == "object" else None


def is_sequence(value: Any) -> bool:
    """Say whether this is a container whose items have indices and no names."""
    return _kind_of(type(value)) == "sequence"


def _classify(cls: type) -> _Kind | None:
    """Return the kind of container that a class is, or None for a leaf."""
    if issubclass(cls, Mapping):
        return "mapping"
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return "named tuple"
    if issubclass(cls, list | tuple | deque | UserList):
        return "sequence"
    if _declared_fields(cls) is not None:
        return "object"
    is_array = any(hasattr(cls, name) for name in ("shape", "__array_interface__"))
    has_attributes = cls.__dictoffset__ != 0
    return "object" if has_attributes and not (is_array or issubclass(cls, _LEAF_TYPES)) else None


_kind_of: Callable[[type], _Kind | None] = lru_cache(maxsize=1024)(_classify)


def _items(container: Any, kind: _Kind) -> Iterable[tuple[Any, Any]] | None:
    """Return a container's keys and values, or None if it is an object that shows nothing."""
    if kind == "sequence":
        return enumerate(container)
    if kind == "object":
        return _attributes(container).items() or None
    if kind == "named tuple":
        return zip(container._fields, container, strict=True)
    return container.items()  # type: ignore[no-any-return]


def _declared_fields(cls: type) -> list[str] | None:
    """Return the names of the fields of a dataclass or an attrs class, or None for another."""
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    fields = getattr(cls, "__attrs_attrs__", None)
    return None if fields is None else [field.name for field in fields]


def _attributes(value: Any) -> dict[str, Any]:
    attributes = getattr(value, "__dict__", None)
    if not attributes and (names := _declared_fields(type(value))):  # it has slots
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return {name: item for name, item in (attributes or {}).items() if str(name)[:2] != "__"}


def _is_plain_list(path: KeyPath, container: Any) -> bool:
    return (
        _kind_of(type(container)) == "sequence"
        and len(container) > _LONG_LIST
        and isinstance(container[0], str | int | float)
    )


def _is_passed_on_whole(path: KeyPath, container: Any) -> bool:
    """Say whether `map_leaves` must leave a container as it is.

    An object that can be indexed or called is more than a record of fields. It may be a dataset, a
    model, or a graph whose parts link back to it, and a copy of it would be huge or broken.
    """
    if _kind_of(type(container)) != "object" or dataclasses.is_dataclass(container):
        return _is_plain_list(path, container)
    return callable(container) or hasattr(type(container), "__getitem__")


def _rebuilt(container: Any, changes: list[tuple[KeyPath, Any]], depth: int) -> Any:
    """Return a copy of a container at this depth, with a new leaf at each of these paths."""
    if len(changes[0][0]) == depth:
        return changes[0][1]
    changes_by_key = defaultdict(list)
    for change in changes:
        changes_by_key[change[0][depth]].append(change)
    kind = _kind_of(type(container))
    old = container if kind == "sequence" else named_fields(container) or {}
    new = {key: _rebuilt(old[key], inner, depth + 1) for key, inner in changes_by_key.items()}
    if kind == "named tuple":
        return container._replace(**new)
    if isinstance(container, tuple):
        return type(container)([new.get(index, item) for index, item in enumerate(container)])
    if kind == "mapping" and not isinstance(container, dict | UserDict):
        # A shallow copy of another mapping may share its storage with the original.
        fields = {**container, **new}
        try:
            return type(container)(fields)
        except TypeError:  # as torch's default_collate does for a class that it can't build
            return fields
    result = copy.copy(container)
    for key, item in new.items():
        if kind == "object":
            object.__setattr__(result, key, item)  # it may be frozen
        else:
            result[key] = item
    return result
