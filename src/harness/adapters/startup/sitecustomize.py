"""Attaches the harness to a process of the user's command, once that imports a loader library.

The harness puts this folder first on PYTHONPATH, so Python runs this file as it starts. It runs
in every Python process of the job, of any version, and so imports next to nothing.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.util import find_spec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))
# An entry of PYTHONPATH that begins like this is no folder. The rest of it holds our instructions.
_CARRIER = os.path.join(_FOLDER, "instructions", "")
_carried = [entry[len(_CARRIER) :] for entry in sys.path if entry.startswith(_CARRIER)]


class _LibraryFinder:
    """An import hook that finds a library as usual, and attaches the harness once it loads."""

    _is_looking = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in ("torch", "nvidia.dali") or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._is_looking = False
        if spec is not None and hasattr(spec.loader, "__dict__"):
            load = spec.loader.exec_module

            def load_and_attach(module: Any) -> None:
                load(module)
                # A task that takes a script over has no use for DALI without torch.
                if self in sys.meta_path and (name == "torch" or not _instructions()[1]):
                    sys.meta_path.remove(self)
                    _attach()

            spec.loader.exec_module = load_and_attach
        return spec


def _decoded() -> bytes:
    from binascii import a2b_base64

    return a2b_base64(_carried[0].replace(os.sep, "").replace("-", "+").replace("_", "/") + "==")


def _instructions() -> Any:
    """Return what was given to `system.script.attaching_environment`."""
    import json

    return json.loads(_decoded())


def _has_harness() -> bool:
    package = find_spec("harness")
    folders = (package.submodule_search_locations or []) if package else []
    return any(os.path.isdir(os.path.join(each, "adapters", "startup")) for each in folders)


def _attach() -> None:
    """Call the `attach` function of the module that the instructions name."""
    module, is_required, instructions = _instructions()
    try:
        if not _has_harness():
            raise ImportError(f"`harness` is not installed for {sys.executable}, or is shadowed")
        import_module(module).attach(instructions)
    except Exception as error:
        if is_required:  # or the script would go on to train
            sys.exit(f"harness: can't attach to this process: {error}.")
        print(f"harness: this process is not watched: {error}.", file=sys.stderr)


def _run_other_sitecustomize() -> None:
    """Import the sitecustomize that this one hides, if there is one, and leave it in our place."""
    ours = sys.modules.pop("sitecustomize")
    try:
        if find_spec("sitecustomize"):
            import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    sys.path[:] = [entry for entry in sys.path if not entry.startswith(_CARRIER)]
    # `watch.function` may be defined before any import. Loading json would slow every process.
    is_urgent = bool(_carried) and b'"function": "' in _decoded() and _has_harness()
    if _carried and not is_urgent:
        sys.meta_path.insert(0, _LibraryFinder())
    try:
        _run_other_sitecustomize()
    finally:
        if is_urgent:
            _attach()
