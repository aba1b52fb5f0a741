"""Running our code just after a script imports a library, without importing that library."""

import sys
from collections.abc import Callable
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def when_imported(name: str, callback: Callable[[Any], None]) -> None:
    """Give a module to `callback` as soon as it has been imported, which may be now or never."""
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, callback))


class _Finder:
    """An import hook that finds one module as usual, and calls back after it has loaded."""

    def __init__(self, name: str, callback: Callable[[Any], None]) -> None:
        self._name, self._callback, self._is_looking = name, callback, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._is_looking = False
        if spec is not None and hasattr(spec.loader, "__dict__"):
            load = spec.loader.exec_module

            def load_and_call_back(module: ModuleType) -> None:
                load(module)
                if module.__name__ == name and self in sys.meta_path:  # a loader may be shared
                    sys.meta_path.remove(self)
                    self._callback(module)

            spec.loader.exec_module = load_and_call_back
        return spec
