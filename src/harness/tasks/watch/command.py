"""Running the user's command as if the harness were not there."""

import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict

import psutil

from harness.system.processes import kill, process_tree
from harness.system.script import Command, attaching_environment, start_command
from harness.tasks.watch.files import Instructions

_WATCHER = "harness.tasks.watch.watcher"
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_FROM_KEYBOARD = ("SIGINT", "SIGQUIT")
_TERMINATE_S = 10


@contextmanager
def running(command: Command, instructions: Instructions) -> Iterator[subprocess.Popen[bytes]]:
    """Start the command on our terminal and files, and pass signals on to it within the block."""
    env = attaching_environment(_WATCHER, asdict(instructions), is_required=False)
    process = start_command(command, env=env, close_fds=False)

    def pass_on(number: int, frame: object) -> None:
        # The terminal sends Ctrl-C to the script too, and a second would cut its clean-up short.
        if not (signal.Signals(number).name in _FROM_KEYBOARD and _is_in_foreground()):
            process.send_signal(number)

    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    previous = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        yield process
    finally:
        process.wait()  # even a fault of ours must not leave the job without its signals
        for number, handler in previous.items():
            signal.signal(number, handler)


def _is_in_foreground() -> bool:
    with suppress(OSError, AttributeError), open("/dev/tty", "rb", 0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def end_by_force(process: subprocess.Popen[bytes]) -> None:
    """Send the command SIGTERM, and kill whatever is left of it a little later."""
    tree: list[psutil.Process] = process_tree(process.pid)
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_TERMINATE_S)
    kill(tree)
