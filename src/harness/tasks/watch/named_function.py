"""Finds the function that `watch.function` names, and puts a timed one in its place.

Its file may be the script itself, which trains before it ends, so we can neither import the file
nor wait for its end. A trace function follows the file's top-level lines until they have passed
the definition, and then removes itself.
"""

import ast
import inspect
import os
import runpy
import sys
from collections.abc import Callable, Generator, Iterator
from functools import partial, wraps
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from harness.system.signal_handlers import suppress_ours
from harness.system.user_code import check_reference, is_file_reference

if TYPE_CHECKING:
    from harness.tasks.watch.sources import Sources

# How far the search can get. A process leaves a file for each stage, and the supervisor explains
# the furthest.
_EXPLANATIONS = {
    "called": "",
    "defined": "{name} was never called, other than inside a dataset or a compiled graph. Name the "
    "function that the training loop calls for each batch.",
    "refused": "{name} is no ordinary function. If it is a class or an object, name its method, as "
    "in Loader.__next__.",
    "ran": "{name} was never defined at the top level of that file. Check its spelling, and name a "
    "method as Class.method.",
}
_NEVER_RAN = "no Python process of the job ran or imported that file."

_search: "_Search | None" = None


def absolute_reference(reference: str) -> str:
    """Check `watch.function`, and return it in a form that holds in any working directory."""
    place, name = check_reference("watch.function", reference)
    return f"{Path(place).expanduser().resolve() if is_file_reference(place) else place}:{name}"


def explain_unseen(reference: str, folder: Path) -> list[str]:
    """Return a warning if the named function gave no batch in any process."""
    reached = (text for stage, text in _EXPLANATIONS.items() if _mark(folder, stage).exists())
    why = next(reached, _NEVER_RAN).format(name=reference.rpartition(":")[2])
    return [f"watch.function={reference} timed nothing: {why}"] if why else []


def _mark(folder: Path, stage: str) -> Path:
    return folder / f"function-{stage}"


def hook_function(reference: str, folder: str, sources: "Callable[[], Sources]") -> None:
    """Time the function's calls, however its file comes to run in this process."""
    global _search
    search = _search = _Search(reference, Path(folder), sources)
    get_code, run_path = SourceFileLoader.get_code, runpy.run_path

    def hooked_get_code(loader: SourceFileLoader, fullname: str) -> Any:  # imports, and python -m
        code = get_code(loader, fullname)
        if search.is_module(fullname, loader.path):
            search.follow(loader.path)
        return code

    def hooked_run_path(path_name: Any, *args: Any, **kwargs: Any) -> Any:  # a spawned rank
        if search.is_script(os.fsdecode(path_name)):
            search.follow(path_name)
        return run_path(path_name, *args, **kwargs)

    SourceFileLoader.get_code = hooked_get_code  # type: ignore[method-assign, assignment]
    runpy.run_path = hooked_run_path
    for name, module in list(sys.modules.items()):
        if search.is_module(name, getattr(module, "__dict__", {}).get("__file__") or ""):
            search.reach("ran")
            search.replace_in(vars(module))
    if sys.argv and search.is_script(sys.argv[0]):
        search.follow(sys.argv[0])


class _Search:
    """This process's search for the function."""

    def __init__(self, reference: str, folder: Path, sources: "Callable[[], Sources]") -> None:
        self._place, _, self.name = reference.rpartition(":")
        self._folder, self.sources = folder, sources
        self._reached: set[str] = set()
        self._tracers: tuple[Any, Any] | None = None  # ours, and the one that it replaced
        self._timed: Any = None  # what we last put in the function's place

    def is_module(self, name: str, path: str) -> bool:
        if not is_file_reference(self._place):
            return name == self._place
        return os.path.basename(path) == os.path.basename(self._place) and self.is_script(path)

    def is_script(self, path: str) -> bool:
        if is_file_reference(self._place):
            return os.path.realpath(path) == self._place
        return os.path.abspath(path).endswith(os.sep + self._place.replace(".", os.sep) + ".py")

    def reach(self, stage: str) -> None:
        if stage not in self._reached:
            self._reached.add(stage)
            with suppress_ours(OSError):
                _mark(self._folder, stage).touch()

    def follow(self, path: str) -> None:
        """Trace a file that is about to run, as far as the function's last definition."""
        self.reach("ran")
        last_line = 0
        with suppress_ours(OSError, SyntaxError, ValueError):  # Python will report these itself
            tree = ast.parse(Path(path).read_bytes())
            last_line = max(_binding_lines(tree, self.name.partition(".")[0]), default=0)
        if not last_line:
            return
        real_path = os.path.realpath(path)

        def on_call(frame: FrameType, event: str, argument: Any) -> Any:
            code = frame.f_code
            is_module = code.co_name == "<module>"
            return (
                on_line if is_module and os.path.realpath(code.co_filename) == real_path else None
            )

        def on_line(frame: FrameType, event: str, argument: Any) -> Any:
            self.replace_in(frame.f_globals)
            if event != "return" and (frame.f_lineno or 0) <= last_line:
                return on_line
            frame.f_trace = None
            self._stop_tracing()
            return None

        self._stop_tracing()
        self._tracers = on_call, sys.gettrace()
        sys.settrace(on_call)

    def _stop_tracing(self) -> None:
        if self._tracers and sys.gettrace() is self._tracers[0]:  # else a debugger has taken over
            sys.settrace(self._tracers[1])

    def note_call(self) -> None:
        if "called" not in self._reached:
            self.reach("called")
            self._stop_tracing()  # the name may be bound again after the training loop

    def replace_in(self, namespace: dict[str, Any]) -> None:
        """Replace the function with a timed one, if a module's namespace has it by now."""
        first, *attributes = self.name.split(".")
        owner, found = None, namespace.get(first)
        for attribute in attributes:
            owner = found
            look_up = inspect.getattr_static if isinstance(owner, type) else getattr
            found = look_up(owner, attribute, None)
        if found is None or found is self._timed:
            return
        is_decorated = isinstance(found, staticmethod | classmethod)
        function = found.__func__ if is_decorated else found
        is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
        if is_async or not (inspect.isroutine(function) or isinstance(function, partial)):
            self.reach("refused")
            return
        timed = _timed(function, is_method=isinstance(owner, type) and not is_decorated)
        self._timed = type(found)(timed) if is_decorated else timed
        if attributes:
            try:
                setattr(owner, attributes[-1], self._timed)
            except (AttributeError, TypeError):  # a built-in or frozen class
                self.reach("refused")
                return
        else:
            namespace[first] = self._timed
        self.reach("defined")


def _binding_lines(node: ast.AST, name: str) -> Iterator[int]:
    """Yield the last line of each statement that may bind a name in a module's own scope."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names = [child.name]
        elif isinstance(child, ast.Import | ast.ImportFrom):
            names = [alias.asname or alias.name.partition(".")[0] for alias in child.names]
        elif isinstance(child, ast.Assign | ast.AnnAssign):
            parts = [part for part in ast.walk(child) if isinstance(part, ast.Name)]
            names = [part.id for part in parts if isinstance(part.ctx, ast.Store)]
        else:
            yield from _binding_lines(child, name)
            continue
        if name in names or "*" in names:
            yield child.end_lineno or child.lineno


def _timed(function: Callable[..., Any], is_method: bool) -> Callable[..., Any]:
    """Wrap a function. The wrapper holds nothing of ours, so that cloudpickle can still send it."""

    def call(*args: Any, **kwargs: Any) -> Any:
        owner = args[0] if is_method and args else None
        return _take(owner, partial(function, *args, **kwargs))

    def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        owner, batches = args[0] if is_method and args else None, function(*args, **kwargs)
        return (yield from _TimedGenerator(owner, batches))

    timed: Any = wraps(function)(generate if inspect.isgeneratorfunction(function) else call)
    timed._torchdynamo_inline = function  # torch.compile traces this in place of the wrapper
    return timed  # type: ignore[no-any-return]


class _TimedGenerator:
    """A generator's stand-in, for which each item is a batch."""

    def __init__(self, owner: Any, batches: Generator[Any, Any, Any]) -> None:
        self._owner, self._batches = owner, batches
        self.throw, self.close = batches.throw, batches.close

    def __iter__(self) -> "_TimedGenerator":
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: Any) -> Any:
        return _take(self._owner, partial(self._batches.send, value))


def _take(owner: Any, next_batch: Callable[[], Any]) -> Any:
    if _search is None:  # the function was sent to a process that is not watched
        return next_batch()
    return _search.sources().take_named(_search.name, owner, next_batch, _search.note_call)
