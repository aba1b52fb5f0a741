"""Starts Python processes by forking a server that has already imported the heavy libraries.

Importing torch takes seconds, and one command does it in every rank. A `ForkedPopen` takes
milliseconds, and its process differs little from a fresh interpreter:

- It is a real child of the caller, which adopts it as a subreaper. So waiting, signals, sessions
  and the process tree work as usual, and /proc shows its own command line and environment.
- Only third-party libraries are preloaded, and they are kept out of `sys.modules` until they are
  imported. The project's modules and `sitecustomize` run anew, and import hooks still fire.
- A launcher gets a server of its own as a child, so the ranks that it starts are forked too.

Forked processes do share their hash seed and their libraries' memory. A test that depends on
either passes `fresh=True` to `Command`, and HARNESS_TEST_FRESH=1 turns forking off for a whole run.
What a fork can't imitate, such as an option of the interpreter, gets a fresh interpreter anyway.
"""

import ctypes
import gc
import inspect
import multiprocessing.process
import os
import pickle
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from contextlib import suppress
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace

# Nearly every process imports these, and nothing asks whether it has.
COMMON = (
    *("numpy.random", "hydra", "filelock", "jinja2", "psutil"),
    *("pydantic.main", "pydantic.type_adapter", "rich.progress", "rich.table"),
)
# These stay hidden until they are imported. torch comes last, since the others must not hold it.
HIDDEN = (
    *("av", "cv2", "PIL.Image", "pyarrow.compute", "pyarrow.parquet", "pandas", "boto3"),
    *("torch.distributed.run", "torch._dynamo"),
)
LAUNCHERS = ("harness", "harness.trials.elastic", "torch.distributed.run")
# Prefixes of the variables that Python or a preloaded library reads once, as it loads.
READ_AT_START = (
    *("PYTHON", "LANG", "LC_", "TZ", "LD_PRELOAD", "OPENCV_", "WANDB_ERROR_REPORTING"),
    *("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"),
)

_ROOM = 60_000  # bytes that the server reserves for a fork's command line, and for its environment
_PR_SET_CHILD_SUBREAPER = 36
_SERVERS_ENVIRONMENT = dict(os.environ)
_start_fresh = subprocess.Popen._execute_child
_PIPES = "p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"

_lock = threading.Lock()
_server = None  # the connection to it, and the id of the process whose child it is


class ForkedPopen(subprocess.Popen):
    """A `Popen` that forks the server if it can, and otherwise starts the program as usual."""

    def _execute_child(self, *arguments):
        call = SimpleNamespace(**inspect.signature(_start_fresh).bind(self, *arguments).arguments)
        request = _request_for(call)
        if request is None:
            return _start_fresh(self, *arguments)
        streams = enumerate((call.p2cread, call.c2pwrite, call.errwrite))
        self.pid = _ask_server(request, [own if given == -1 else given for own, given in streams])
        self._child_created = True
        return self._close_pipe_fds(*(getattr(call, name) for name in _PIPES))


def _request_for(call):
    """Describe the process that this call asks for, or return None if a fork can't be it."""
    if sys.platform != "linux" or "HARNESS_TEST_FRESH" in os.environ:
        return None
    if _server and _server.parent != os.getpid():  # only an ancestor can adopt the server's forks
        return None
    if call.shell or call.preexec_fn or call.pass_fds or isinstance(call.args, str | os.PathLike):
        return None
    words = list(map(os.fsdecode, call.args))
    env = dict(os.environ if call.env is None else call.env)
    rest = words[2:] if words[1:2] == ["-u"] else words[1:]
    if shutil.which(words[0], path=env.get("PATH")) != sys.executable or not rest:
        return None
    folder = os.path.abspath(call.cwd or ".")
    if rest[0] not in ("-m", "-c") and not Path(folder, rest[0]).is_file():
        return None
    if _read_at_start(env) != _read_at_start(_SERVERS_ENVIRONMENT):
        return None
    return SimpleNamespace(
        words=words,
        rest=rest,
        env=env,
        folder=folder,
        new_session=call.start_new_session,
        cores=os.sched_getaffinity(0),
    )


def _read_at_start(env):
    names = {name for name in env if name.startswith(READ_AT_START)} - {"PYTHONPATH"}
    return {name: env[name] for name in names}


def _ask_server(request, streams):
    """Return the id of a new child of this process, which has these standard streams."""
    global _server
    prctl = ctypes.CDLL(None).prctl
    with _lock:
        _server = _server or _start_server()
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        try:
            socket.send_fds(_server.connection, [pickle.dumps(request)], streams)
            return int(_server.connection.recv(20))
        finally:
            prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))


def _start_server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, __file__, str(theirs.fileno()), " " * _ROOM],
            env=_SERVERS_ENVIRONMENT | {"TEST_ROOM": " " * _ROOM},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
        )
    return SimpleNamespace(connection=ours, parent=os.getpid(), process=process)


# The rest runs in the server and its forks.


class _HiddenPackages:
    """An import hook that takes packages out of `sys.modules`, and returns each on its import."""

    def __init__(self, packages):
        self._modules = {package: {} for package in packages}
        for name in list(sys.modules):
            if (package := name.partition(".")[0]) in packages:
                self._modules[package][name] = sys.modules.pop(name)

    def find_spec(self, name, path=None, target=None):
        spec = PathFinder.find_spec(name) if name in self._modules else None
        if spec is None or "site-packages" not in (spec.origin or ""):  # a test's own stand-in
            return None
        spec.loader = SimpleNamespace(
            create_module=lambda spec: None,
            exec_module=lambda module: sys.modules.update(self._modules.pop(name)),
        )
        return spec


def _preload():
    for name in (*COMMON, *HIDDEN):
        if find_spec(name.partition(".")[0]):
            import_module(name)
    torch, numpy = sys.modules["torch"], sys.modules["numpy"]
    hook = _HiddenPackages({name.partition(".")[0] for name in HIDDEN})
    sys.meta_path.insert(sys.meta_path.index(PathFinder), hook)
    gc.freeze()  # or each fork's first collection would copy every page
    return torch.default_generator.seed, numpy.random.seed


def _fork():
    with warnings.catch_warnings():  # about the idle thread of pyarrow's allocator
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def _serve(connection):
    """Fork for each request until the parent is gone. Only the forks return."""
    # A signal to the parent's process group is not meant for the server.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with suppress(ConnectionError):
        while True:
            message, streams, *_ = socket.recv_fds(connection, 3 * _ROOM, 3)
            if not message:
                break
            reading, writing = os.pipe()
            if not (go_between := _fork()):
                go_between = os.getpid()
                if _fork():
                    os._exit(0)  # which leaves the fork to the subreaper
                while os.getppid() == go_between:
                    time.sleep(0.002)
                connection.close()
                os.close(reading)
                return pickle.loads(message), streams, writing
            for descriptor in (writing, *streams):
                os.close(descriptor)
            os.waitpid(go_between, 0)
            with open(reading, "rb") as pid:
                connection.send(pid.read() or b"the fork failed")
    os._exit(0)


def _become_a_fork(connection):
    """Serve, and in each fork return its request once the process is set up as `Popen` would."""
    global _server
    request, streams, ready = _serve(connection)
    if request.new_session:
        os.setsid()
    _server = SimpleNamespace(parent=None)
    if request.rest[0] == "-m" and request.rest[1] in LAUNCHERS:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if not _fork():
            for descriptor in (ours.detach(), ready, *streams):
                os.close(descriptor)
            return _become_a_fork(theirs)
        theirs.close()
        _server = SimpleNamespace(connection=ours, parent=os.getpid())
        subprocess.Popen._execute_child = ForkedPopen._execute_child
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(request.folder)
    os.sched_setaffinity(0, request.cores)
    os.environ.clear()
    os.environ.update(request.env)
    _show_in_proc(request.words, [f"{name}={value}" for name, value in request.env.items()])
    with open(ready, "w") as pid:
        pid.write(str(os.getpid()))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    return request


def _show_in_proc(words, variables):
    """Overwrite the memory that /proc reads the command line and the environment from."""
    fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    bounds = list(map(int, fields[45:49]))
    for strings, start, end in ((words, *bounds[:2]), (variables, *bounds[2:])):
        text = os.fsencode("\0".join(strings))[: end - start - 1]
        ctypes.memmove(start, text.ljust(end - start, b"\0"), end - start)


def _python_path(env):
    return [
        os.path.abspath(entry) for entry in env.get("PYTHONPATH", "").split(os.pathsep) if entry
    ]


def _run(request, standard_path):
    """Do what the interpreter does with its command line."""
    tempfile.tempdir = None
    multiprocessing.process.ORIGINAL_DIR = request.folder
    unbuffered = request.words[1] == "-u"
    sys.stdout.reconfigure(line_buffering=unbuffered or os.isatty(1), write_through=unbuffered)
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    first, *others = request.rest
    sys.orig_argv = request.words
    sys.argv = [first, *others[1:]] if first in ("-m", "-c") else request.rest
    sys.path[:] = [*_python_path(request.env), *standard_path]
    sys.modules.pop("sitecustomize", None)
    if find_spec("sitecustomize"):
        import_module("sitecustomize")
    if first == "-m":
        sys.path.insert(0, request.folder)
        runpy._run_module_as_main(others[0])
    elif first == "-c":
        sys.path.insert(0, "")
        exec(compile(others[0], "<string>", "exec"), vars(main))
    else:
        main.__file__ = os.path.abspath(first)
        sys.path.insert(0, os.path.dirname(os.path.realpath(first)))
        exec(compile(Path(first).read_bytes(), main.__file__, "exec"), vars(main))


def _main():
    del sys.path[0]  # this folder
    standard_path = [entry for entry in sys.path if entry not in _python_path(os.environ)]
    seed_functions = _preload()
    request = _become_a_fork(socket.socket(fileno=int(sys.argv[1])))
    for seed in seed_functions:  # forks would otherwise draw the same random numbers
        seed()
    _run(request, standard_path)


if __name__ == "__main__":
    _main()
