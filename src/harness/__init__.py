"""Measure data loaders, and train with the one that wins.

The public API is `open_loader` and `HarnessError`. Everything else in the package is internal.
"""

from typing import TYPE_CHECKING, Any

from harness.system.errors import HarnessError

if TYPE_CHECKING:
    from harness.api import open_loader

__all__ = ["HarnessError", "open_loader"]


def __getattr__(name: str) -> Any:
    if name == "open_loader":  # imported late, since it brings in torch
        from harness.api import open_loader

        return open_loader
    raise AttributeError(f"module 'harness' has no attribute {name!r}")
