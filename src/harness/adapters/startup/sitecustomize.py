"""Attaches the harness to a process of the user's command, once that has imported torch.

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


class _TorchFinder:
    """An import hook that finds torch as usual, and attaches the harness after it has loaded."""

    _is_looking = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self._is_looking:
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
                sys.meta_path.remove(self)
                _attach()

            spec.loader.exec_module = load_and_attach
        return spec


def _attach() -> None:
    """Call the function that `system.script.attaching_environment` named."""
    import base64
    import json

    if not _carried:
        return
    text = base64.urlsafe_b64decode(_carried[0].replace(os.sep, "") + "==")
    module, is_required, instructions = json.loads(text)
    try:
        package = find_spec("harness")
        folders = (package.submodule_search_locations or []) if package else []
        if not any(os.path.isdir(os.path.join(each, "adapters", "startup")) for each in folders):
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
    sys.meta_path.insert(0, _TorchFinder())
    _run_other_sitecustomize()
