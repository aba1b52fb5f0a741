"""Taking the loader out of a training script, by running the script until it iterates that loader.

The script runs on a thread of its own, which then sleeps for ever. Unwinding it instead would run
its `finally` blocks, which may close the loader's files or save an untrained model.
"""

import os
import runpy
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, NoReturn
from unittest.mock import patch

from torch.utils.data import DistributedSampler

from harness.adapters.loader_numbers import LoaderNumbers, NumberedLoader
from harness.adapters.loader_traits import samplers_of
from harness.adapters.observing import (
    LoaderObserver,
    TakeBatch,
    hand_over,
    observe_new_loaders,
    stop_observing,
)
from harness.adapters.target import reusing_process_group
from harness.system.errors import InputError
from harness.system.script import (
    PythonScript,
    is_another_environment,
    python_script,
    require_command,
)
from harness.system.user_code import user_code

_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_has_run_on_several_ranks = False


class ScriptLoader(NamedTuple):
    loader: Any
    sets_epoch: bool  # the script tells its sampler the epoch
    warnings: list[str]


def loader_of_script(pick: str | None, world_size: int) -> ScriptLoader:
    """Run the command's script up to the loader that `pick` means, and return that loader."""
    global _has_run_on_several_ranks
    command = require_command()
    script = python_script(command)
    os.chdir(command.folder)  # an earlier run of the script may have left it
    os.environ["WANDB_MODE"] = "disabled"  # a trial is no run of the user's
    _has_run_on_several_ranks |= world_size > 1
    if not (_has_run_on_several_ranks or script.torchrun_ranks):
        for name in _RANK_VARIABLES:  # or it would take itself for a job of torchrun's
            os.environ.pop(name, None)

    told_epoch: list[Any] = []
    set_epoch = DistributedSampler.set_epoch

    def note_epoch(sampler: Any, epoch: int) -> None:
        told_epoch.append(sampler)
        set_epoch(sampler, epoch)

    with ExitStack() as stack:
        finder = _Finder(LoaderNumbers(pick), stack)
        finder.next_observer = observe_new_loaders(finder)
        stack.callback(observe_new_loaders, finder.next_observer)
        stack.callback(stop_observing, finder)
        stack.enter_context(reusing_process_group())
        stack.enter_context(patch.object(DistributedSampler, "set_epoch", note_epoch))
        # Only the main thread may set a handler, and the script's would have nothing to handle.
        stack.enter_context(patch.object(signal, "signal", lambda *_: signal.SIG_DFL))
        threading.Thread(target=finder.run, args=(script,), daemon=True).start()
        loader, numbered = finder.found.result()

    warnings = []
    if pick is None:
        warnings.append(
            f"This is the first loader that the script iterates with gradients on: {numbered}. "
            "task=watch lists them all, and data.pick chooses another."
        )
    if is_another_environment(script.interpreter):
        warnings.append(f"The script ran in the harness's Python, and not in {script.interpreter}.")
    samplers = [sampler for sampler in samplers_of(loader) if hasattr(sampler, "set_epoch")]
    sets_epoch = any(sampler is told for sampler in samplers for told in told_epoch)
    sets_epoch |= finder.is_in_lightning and bool(samplers)
    return ScriptLoader(loader, sets_epoch, warnings)


class _Finder(LoaderObserver):
    """Lets a script's other loaders run as they are, and stops it at the picked one."""

    def __init__(self, numbers: LoaderNumbers, patches: ExitStack) -> None:
        self.next_observer: LoaderObserver | None = None  # of the loader, once it is found
        self.found: Future[tuple[Any, NumberedLoader]] = Future()
        self.is_in_lightning = False  # which calls set_epoch only after it has begun to iterate
        self._numbers, self._patches = numbers, patches

    def run(self, script: PythonScript) -> None:
        try:
            with user_code():
                _run_as_main(script)
            self.found.set_exception(self._not_found())
        except BaseException as error:
            if not self.found.done():
                self.found.set_exception(error)

    def start(self, loader: Any, make_iterator: Callable[[], Any]) -> Any:
        numbered = self._numbers.find(loader)
        if not self._numbers.is_picked(numbered):
            return make_iterator()
        if not (_is_being_built(loader) and self.next_observer):
            self._stop_at(loader, numbered)
        # Such as timm's MultiEpochsDataLoader, which keeps this iterator for all its epochs.
        iterate = type(loader).__iter__

        def stop_or_iterate(instance: Any) -> Any:
            return self._stop_at(loader, numbered) if instance is loader else iterate(instance)

        self._patches.enter_context(patch.object(type(loader), "__iter__", stop_or_iterate))
        hand_over(loader, self.next_observer)
        return self.next_observer.start(loader, make_iterator)

    def _stop_at(self, loader: Any, numbered: NumberedLoader) -> NoReturn:
        self.is_in_lightning = _is_in_lightnings_loop()
        self.found.set_result((_outermost(loader), numbered))
        while True:
            threading.Event().wait()

    def probe_for(self, loader: Any, iterator: Any) -> None:
        return None

    def new_epoch(self, loader: Any) -> TakeBatch:
        return lambda next_batch: next_batch()

    def _not_found(self) -> InputError:
        if not self._numbers.loaders:
            return InputError(
                "The script ended without iterating a torch DataLoader. To measure another kind of "
                "loader, name it with data=custom data.target=file.py:name."
            )
        choices = "; ".join(f"data.pick={each.number} ({each})" for each in self._numbers.loaders)
        return InputError(f"The script ended without iterating such a loader. Choose: {choices}.")


def _run_as_main(script: PythonScript) -> None:
    sys.argv = [script.name, *script.arguments]
    sys.path.insert(0, os.getcwd() if script.is_module else str(Path(script.name).resolve().parent))
    try:
        if script.is_module:
            runpy.run_module(script.name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(script.name), run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise InputError(
                f"The script exited with {ending.code!r} before it iterated its loader. Its output "
                "is in the logs folder beside the result."
            ) from None


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def _is_being_built(loader: Any) -> bool:
    return any(
        frame.f_code.co_name == "__init__"
        and frame.f_locals.get(frame.f_code.co_varnames[0]) is loader
        for frame in _callers()
    )


def _outermost(loader: Any) -> Any:
    """Return accelerate's wrapper if that is what iterates the loader, since it splits the data."""
    for frame in _callers():
        if frame.f_globals.get("__name__") == "accelerate.data_loader":
            wrapper = frame.f_locals.get("self")
            if frame.f_code.co_name == "__iter__" and hasattr(wrapper, "base_dataloader"):
                return wrapper
    return loader


def _is_in_lightnings_loop() -> bool:
    return any(str(f.f_globals.get("__name__")).endswith(".loops.fit_loop") for f in _callers())
