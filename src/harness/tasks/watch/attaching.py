"""Attaches the watcher to one process of the job, and hooks each library that the job imports.

Under `watch.function` this runs before the script's first line. So it imports neither torch nor
NumPy, which read environment variables that the script may be about to set.
"""

import sys
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from harness.system.import_hooks import when_imported
from harness.system.signal_handlers import is_from_signal_handler
from harness.tasks.watch.named_function import hook_function

if TYPE_CHECKING:
    from harness.tasks.watch.sources import Sources


def attach(fields: dict[str, Any]) -> None:
    """Watch every loader of this process, and of those that it forks."""

    @cache
    def sources() -> "Sources":
        from harness.tasks.watch.sources import start_watching

        return start_watching(fields)

    def hook_torch(torch: Any) -> None:
        from harness.tasks.watch.watcher import watch_torch

        when_imported("accelerate.data_loader", _harmless(watch_torch(sources()).hook_accelerate))

    def hide_from_dynamo(dynamo: Any) -> None:
        from harness.system.torch_internals import never_compile

        never_compile("harness")

    hooks: dict[str, Callable[[Any], None]] = {
        "torch": hook_torch,
        "torch._dynamo": hide_from_dynamo,
        "nvidia.dali": lambda dali: sources().hook_dali_pipelines(dali),
        "nvidia.dali.plugin.pytorch": lambda plugin: sources().hook_dali_iterators(plugin),
    }
    for name, hook in hooks.items():
        when_imported(name, _harmless(hook))
    if fields["function"]:
        hook_function(fields["function"], fields["folder"], sources)


def _harmless(hook: Callable[[Any], None]) -> Callable[[Any], None]:
    """Keep a hook's faults, as with an unknown version of a library, from failing the import."""

    def try_hook(module: Any) -> None:
        try:
            hook(module)
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            print(f"harness: {module.__name__} is not watched: {error!r}.", file=sys.stderr)

    return try_hook
