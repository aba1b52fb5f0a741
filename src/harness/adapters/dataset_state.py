"""Finding the state that a dataset uses while it loads, and the changes that workers never see.

A watched job must not be disturbed, so nothing here calls the user's code. The search reads the
bytecode of `__getitem__` or `__iter__`, and follows the methods, attributes and globals named
there. So it also counts an attribute that only an untaken branch reads.
"""

import dis
import time
from collections import deque
from collections.abc import Iterator
from functools import cache, partial
from itertools import islice
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from harness.adapters.reports import UnseenChanges
from harness.system.user_code import is_library

SCALARS = (bool, int, float, str, bytes, type(None))
_ENTRY_POINTS = frozenset(
    ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
)
# Their objects are shared among processes, or hold nothing that a script sets.
_CLOSED_PACKAGES = frozenset(
    ("multiprocessing", "ctypes", "threading", "logging", "pathlib", "numpy", "pandas", "pyarrow")
)
_MUTATORS = frozenset(
    ("append", "appendleft", "extend", "insert", "pop", "popleft", "remove", "clear", "add")
)
_ITEM_WRITES = ("STORE_SUBSCR", "DELETE_SUBSCR", "DUP_TOP_TWO", "COPY")  # the last two begin `+=`
_MOST_PARTS, _MOST_ITEMS, _HASHED_VALUES = 300, 32, 1024
_FREE_COMPARISONS, _COMPARING_SHARE = 3, 0.002  # after the first few, of the time at most
_MOST_FINDS = 3  # the first may come with a mere look at the data, whose log is dropped


class Part(NamedTuple):
    """A value that loading may use."""

    name: str  # as the user's code would write it, such as "dataset.transform.size"
    value: Any
    keys: tuple[str, ...] = ()  # the attributes, globals and dictionary keys that lead to it
    owner: type | None = None  # the class of the last object on the way


class LoadingState:
    """The values and the code that can be reached from the loading methods of some objects."""

    def __init__(self, **roots: Any) -> None:
        self.parts: list[Part] = []
        self.codes: set[CodeType] = set()
        self._pending = deque((Part(name, root), frozenset[str]()) for name, root in roots.items())
        seen: set[int] = set()
        while self._pending and len(self.parts) < _MOST_PARTS:
            part, asked = self._pending.popleft()
            self.parts.append(part)
            if type(part.value) not in SCALARS and id(part.value) not in seen:
                seen.add(id(part.value))
                self._enter(part, asked)

    def _enter(self, part: Part, asked: frozenset[str]) -> None:
        """Queue what a value holds. `asked` has the names in the code that uses the value."""
        name, value, keys, owner = part
        kind = type(value)
        if issubclass(kind, list | tuple | dict):
            for key, item in short_items(value):
                path = (*keys, key) if type(key) is str else keys
                self._pending.append((Part(f"{name}[{key!r}]", item, path, owner), asked))
        elif kind is FunctionType:
            self._add_function(value)
        elif kind is MethodType:
            self._pending.append((part._replace(value=value.__self__), frozenset([value.__name__])))
        elif kind is partial:
            held = (value.func, value.args, value.keywords)
            self._pending += (
                (Part(f"{name}.{key}", item, keys, owner), asked)
                for key, item in zip(("func", "args", "keywords"), held, strict=True)
            )
        elif not is_closed(kind):
            self._enter_object(part, asked)

    def _enter_object(self, part: Part, asked: frozenset[str]) -> None:
        kind: type = type(part.value)
        methods, defaults = _members(kind)
        own: set[str] = set()  # the names in its own methods
        called, due = set[str](), set(asked | _ENTRY_POINTS)
        while due := (due & methods.keys()) - called:
            called |= due
            for method in [each for name in sorted(due) for each in methods[name]]:
                own |= self._add_function(method)
            due = set(own)
        attributes, names = attributes_of(part.value), frozenset(own | asked)
        for key in sorted(names & (attributes.keys() | defaults.keys())):
            value = attributes[key] if key in attributes else vars(defaults[key]).get(key)
            child = Part(f"{part.name}.{key}", value, (*part.keys, key), kind)
            self._pending.append((child, frozenset(own) or asked))

    def _add_function(self, function: FunctionType) -> frozenset[str]:
        """Note a function's code, queue the user's globals that it names, and return its names."""
        code = function.__code__
        names = names_in(code)
        if code not in self.codes:
            self.codes.add(code)
            if not is_library(code.co_filename):
                for key in sorted(names & function.__globals__.keys()):
                    if not issubclass(type(value := function.__globals__[key]), type | ModuleType):
                        self._pending.append((Part(key, value, (key,)), names))
        return names


def package_of(kind: type | None) -> str:
    return str(getattr(kind, "__module__", "")).partition(".")[0]


def is_closed(kind: type) -> bool:
    """Say whether a search should stay out of this class's objects."""
    is_plain = issubclass(kind, type | ModuleType | torch.Tensor | np.ndarray)
    holds_file = kind is np.lib.npyio.NpzFile
    return is_plain or (package_of(kind) in _CLOSED_PACKAGES and not holds_file)


def attributes_of(value: Any) -> dict[str, Any]:
    """Return an object's own attributes, without running its `__getattr__`."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def short_items(container: Any) -> list[tuple[Any, Any]]:
    """Return the keys and items of a short list, tuple or dict, and nothing for a long one."""
    base: Any = next(each for each in (dict, list, tuple) if issubclass(type(container), each))
    if base.__len__(container) > _MOST_ITEMS:
        return []
    if base is dict:
        return [pair for pair in list(dict.items(container)) if type(pair[0]) in (str, int)]
    return list(enumerate(base.__iter__(container)))


@cache
def _members(kind: type) -> tuple[dict[str, list[FunctionType]], dict[str, type]]:
    """Return a class's methods, with those they override, and the class that holds each default."""
    methods: dict[str, list[FunctionType]] = {}
    defaults: dict[str, type] = {}
    for base in kind.__mro__[:-1]:
        for name, member in list(vars(base).items()):
            function: Any = member.fget if type(member) is property else member
            if type(function) in (staticmethod, classmethod):
                function = function.__func__
            if type(function) is FunctionType:
                wrapped = vars(function).get("__wrapped__")
                found = [each for each in (function, wrapped) if type(each) is FunctionType]
                methods.setdefault(name, []).extend(found)
            elif not name.startswith("__") and type(member) is not MemberDescriptorType:
                defaults.setdefault(name, base)
    return methods, defaults


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _with_nested(constant)


@cache
def names_in(code: CodeType) -> frozenset[str]:
    """Return the attributes and globals that a function names."""
    return frozenset(name for each in _with_nested(code) for name in each.co_names)


@cache
def _written_by(code: CodeType) -> frozenset[str]:
    """Return the attributes and globals that a function assigns to, or whose items it changes."""
    written = set()
    for each in _with_nested(code):
        steps = list(dis.get_instructions(each))
        for step, second, third in zip(steps, steps[1:], [*steps[2:], steps[-1]], strict=False):
            is_changed = step.opname in ("LOAD_ATTR", "LOAD_GLOBAL") and (
                third.opname in _ITEM_WRITES[:2]
                or (third.opname in _ITEM_WRITES and second.opname.startswith("LOAD_FAST"))
                or (second.opname in ("LOAD_ATTR", "LOAD_METHOD") and second.argval in _MUTATORS)
            )
            if is_changed or step.opname in ("STORE_ATTR", "STORE_GLOBAL"):
                written.add(step.argval)
    return frozenset(written)


def plain_array(value: Any) -> np.ndarray[Any, Any] | None:
    """Return an array, or a view of a tensor in the CPU's memory, or None for anything else."""
    if type(value) is torch.Tensor and value.is_cpu:
        try:
            return value.detach().numpy()
        except (TypeError, RuntimeError):  # it is sparse, or NumPy lacks its dtype
            return None
    return np.asarray(value) if type(value) in (np.ndarray, np.memmap) else None


def array_hash(array: np.ndarray[Any, Any]) -> int:
    """Hash an array's shape and evenly spaced values, in a time that its size does not affect."""
    values = array.flat[:: (array.size // _HASHED_VALUES) | 1]
    return xxhash.xxh3_64_intdigest(repr(array.shape).encode() + values.tobytes()) >> 1


def _is_shared(value: Any) -> bool:
    """Say whether an array's memory may be shared with the workers, as a mapped file's is."""
    while issubclass(type(value), np.ndarray) and value.base is not None:
        value = value.base
    if type(value) is torch.Tensor:
        return bool(value.is_shared())
    return type(value) not in (np.ndarray, bytes)


def _summary(value: Any, depth: int = 2) -> Any:
    """Return something that changes when the value does, or None if workers see its changes."""
    kind = type(value)
    if kind in SCALARS or issubclass(kind, np.number | np.bool_):
        return repr(value[:1000] if kind in (str, bytes) else value)
    if (array := plain_array(value)) is not None:
        return None if _is_shared(value) else array.dtype.hasobject or array_hash(array)
    if kind in (list, tuple):
        spaced = islice(value[:: len(value) // _MOST_ITEMS + 1], _MOST_ITEMS if depth > 1 else 4)
        return len(value), [_summary(each, depth - 1) for each in spaced] if depth else None
    if kind is dict and depth < 2:  # a record in a list
        return [_summary(each, 0) for each in islice(value.values(), 4)] if depth else kind
    if kind is FunctionType:
        return value.__code__
    if kind is MethodType:
        return _summary(value.__func__)
    if package_of(kind) == "pathlib":
        return str(value)
    return id(value) if package_of(kind) in ("pandas", "pyarrow") else kind


class WorkersCopy:
    """Remembers a loader's dataset as its persistent workers copy it. Make it as they start."""

    def __init__(self, loader: Any) -> None:
        self._began, self._spent_s = time.monotonic(), 0.0
        self._epoch, self._finds = -1, 0
        self._copied: dict[str, list[Any]] = {}  # a bound method and its object share a name
        for part in self._state(loader).parts:
            self._copied.setdefault(part.name, []).append(_summary(part.value))

    @classmethod
    def of(cls, loader: Any) -> "WorkersCopy | None":
        """Return None unless the loader keeps its workers from one epoch to the next."""
        return cls(loader) if loader.persistent_workers and loader.num_workers else None

    def begin_epoch(self, loader: Any) -> UnseenChanges | None:
        """Return what has changed since the workers started, of all that loading only reads."""
        self._epoch += 1
        began = time.monotonic()
        has_time = self._spent_s < _COMPARING_SHARE * (began - self._began)
        is_due = self._epoch > 0 and (self._epoch <= _FREE_COMPARISONS or has_time)
        if not is_due or self._finds >= _MOST_FINDS:
            return None
        names = self._changed(self._state(loader))
        self._spent_s += time.monotonic() - began
        self._finds += bool(names)
        return UnseenChanges(self._epoch, names) if names else None

    @staticmethod
    def _state(loader: Any) -> LoadingState:
        return LoadingState(dataset=loader.dataset, collate_fn=loader.collate_fn)

    def _changed(self, state: LoadingState) -> list[str]:
        changed = [
            part
            for part in state.parts
            # accelerate's wrapper passes the epoch on, and seldom reads its own copy.
            if part.name in self._copied and package_of(part.owner) != "accelerate"
            if _summary(part.value) not in (None, *self._copied[part.name])
        ]
        if not changed:
            return []
        # What loading writes is each process's own: a counter, a cache or an open file.
        written = set[str]().union(*map(_written_by, state.codes))
        named = set[Any]().union(*map(names_in, state.codes))
        named.update(each for code in state.codes for each in code.co_consts if type(each) is str)
        names: list[str] = []
        for name, _, keys, _ in changed:
            is_inside = name.startswith(tuple(outer + mark for outer in names for mark in ".["))
            is_own = written.intersection(keys) or "cache" in name.lower()
            if named.issuperset(keys[-1:]) and not (is_inside or is_own):
                names.append(name)
        return names[:_MOST_ITEMS]
