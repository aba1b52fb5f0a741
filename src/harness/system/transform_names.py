"""Tells from a stack which transform is running, without knowing any library's classes.

A transform is a callable object, or a function in a container. A container, such as a `Compose` or
an `nn.Sequential`, calls the transforms that it holds, and they are named in its place.
"""

import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from types import FrameType, FunctionType, MethodType
from typing import Any, NamedTuple
from weakref import ref

from harness.system.user_code import is_library

CALL_NAMES = frozenset({"__call__", "forward"})
# These packages' callable objects are plumbing, except for torch's modules.
_PLUMBING = sys.stdlib_module_names | {"torch", "numpy", "pyarrow", "datasets", "harness"}
_MOST_KNOWN, _MOST_MEMBERS = 512, 256


class _Callable(NamedTuple):
    name: str
    members: dict[int, str]  # of a container: the names, by the id of each object or code


_known: dict[int, tuple[ref[Any], _Callable]] = {}


def transform_in(frames: Sequence[FrameType]) -> tuple[str | None, FrameType | None]:
    """Return the name of the transform that runs in these frames, and the frame of its call."""
    name, its_frame, members = None, None, dict[int, str]()
    last: Any = None
    for frame in frames:
        code = frame.f_code
        if id(code) in members:
            name, its_frame, members = members[id(code)], frame, {}
        elif code.co_name in CALL_NAMES and code.co_argcount:
            owner = frame.f_locals.get(code.co_varnames[0])
            if owner is last or (found := _describe(owner)) is None:
                continue
            if name is None or members or found.members:
                name, its_frame = members.get(id(owner), found.name), frame
                last, members = owner, found.members
    return name, its_frame


def _describe(owner: Any) -> _Callable | None:
    if not _may_transform(owner.__class__):
        return None
    if (known := _known.get(id(owner))) and known[0]() is owner:
        return known[1]
    found = _Callable(type(owner).__name__, _names_of(_members(owner)))
    if len(_known) >= _MOST_KNOWN:
        _known.clear()
    with suppress(TypeError):  # it has `__slots__`
        _known[id(owner)] = ref(owner), found
    return found


@lru_cache(maxsize=_MOST_KNOWN)
def _may_transform(kind: Any) -> bool:
    module = str(kind.__module__)
    if issubclass(kind, type):
        return False
    is_plumbing = module.partition(".")[0] in _PLUMBING and not module.startswith("torch.nn.")
    return not is_plumbing or _is_users(kind)


def _is_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or (file is not None and not is_library(file))


def _members(owner: Any) -> list[Any]:
    """Return the transforms that an object holds, if it is a container."""
    try:
        attributes = dict(object.__getattribute__(owner, "__dict__"))
    except AttributeError:
        return []
    modules = list(attributes.pop("_modules", {}).values())
    if any(kind.__name__ == "Sequential" for kind in type(owner).__mro__):
        return modules
    is_users = _is_users(type(owner))
    for name, value in attributes.items():
        is_list = type(value) in (list, tuple) and 0 < len(value) <= _MOST_MEMBERS
        if is_list and (is_users or name == "transforms") and all(map(callable, value)):
            return list(value)
    held = [
        each for each in attributes.values() if callable(each) and _may_transform(each.__class__)
    ]
    for module in modules:  # a ModuleList is never called, but its modules are
        is_list = type(module).__name__ == "ModuleList"
        held += vars(module)["_modules"].values() if is_list else [module]
    return held if is_users and len(held) > 1 else []


def _names_of(members: list[Any]) -> dict[int, str]:
    """Name each member. The second of two namesakes is numbered, as in "Resize #2"."""
    names, seen = {}, Counter[str]()
    for member in members:
        called = member.func if type(member) is partial else member
        called = called.__func__ if type(called) is MethodType else called
        is_function = type(called) is FunctionType
        key = id(called.__code__ if is_function else called)
        if key not in names:
            name = called.__name__ if is_function else type(called).__name__
            seen[name] += 1
            names[key] = f"{name} #{seen[name]}" if seen[name] > 1 else name
    return names
