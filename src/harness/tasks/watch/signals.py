"""Passes signals on to a watched command, so that each reaches it exactly once.

The command shares our process group and terminal. A signal from the keyboard, one to the group,
and one that Slurm or systemd sends to every process all reach it without us. Many trainers save a
checkpoint on the first signal and quit at once on the second, so we must pass on only those that
were sent to us alone. A signal doesn't say which kind it is. So an idle shell runs beside the
command as a witness: if it got the signal too, then so did the command.
"""

import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

from harness.system.script import Command, start_command

_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_WINDOW_S = 0.5  # within which a sender gets round to every process
_REPEAT_S = 0.05  # within which two signals count as one, as `timeout` sends them
_POLL_S = 0.02
# A signal interrupts `read` in some shells, and its trap waits for the next line in others.
_WITNESS_LOOP = 'echo; while hit=; read line || [ "$hit" ]; do :; done'


class _Received(NamedTuple):
    number: int
    is_repeat: bool


class _Witness:
    """A shell that prints the number of each signal that it gets, until its input is closed."""

    def __init__(self, numbers: Sequence[int], words: list[str], is_in_our_group: bool) -> None:
        traps = "".join(f"trap 'hit=1; echo {number}' {number}; " for number in numbers)
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", traps + _WITNESS_LOOP, "sh", *words],  # `pkill -f` matches the words
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={},
            start_new_session=not is_in_our_group,
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin.fileno(), self._process.stdout.fileno()
        os.read(self._output, 1)  # its traps are set
        os.set_blocking(self._input, False)
        os.set_blocking(self._output, False)
        self._seen: list[tuple[int, float]] = []

    def listen(self) -> None:
        """Note the signals that it has got since the last call, and forget the old ones."""
        now = time.monotonic()
        self._seen = [(number, at) for number, at in self._seen if now < at + 2 * _WINDOW_S]
        with suppress(OSError):
            self._seen += [(int(number), now) for number in os.read(self._output, 4096).split()]

    def also_got(self, number: int) -> bool:
        """Wait a moment for it to get this signal. Each that it got answers only one question."""
        deadline = time.monotonic() + _WINDOW_S
        while True:
            self.listen()
            if seen := next((each for each in self._seen if each[0] == number), None):
                self._seen.remove(seen)
                return True
            if time.monotonic() > deadline:
                return False
            with suppress(OSError):
                os.write(self._input, b"\n")
            time.sleep(_POLL_S)

    def close(self) -> None:
        with self._process:
            self._process.kill()


@contextmanager
def running_with_our_signals(
    command: Command, env: dict[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    """Start the command on our terminal and files. Within the block, no signal stops us."""
    numbers = [int(getattr(signal, name)) for name in _PASSED_ON]
    # The command inherits a signal that is ignored, as SIGHUP is under nohup.
    numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    received: queue.SimpleQueue[_Received | None] = queue.SimpleQueue()
    last_received: dict[int, float] = {}

    def receive(number: int, frame: object) -> None:
        now = time.monotonic()
        is_repeat = number in last_received and now < last_received[number] + _REPEAT_S
        if not is_repeat:
            last_received[number] = now
        received.put(_Received(number, is_repeat))

    with ExitStack() as stack:
        # A command that moves to a group of its own no longer gets our group's signals.
        inside, outside = (
            stack.enter_context(closing(_Witness(numbers, command.words, is_in_our_group)))
            for is_in_our_group in (True, False)
        )
        for number in numbers:
            stack.callback(signal.signal, number, signal.signal(number, receive))
        process = start_command(command, env=env, close_fds=False)
        # It is a thread, so that a slow disk or a full pipe never holds a signal up.
        relay = threading.Thread(target=_relay, args=(received, process, inside, outside))
        relay.start()
        stack.callback(relay.join)
        stack.callback(received.put, None)
        stack.callback(process.wait)  # even a fault of ours must not leave it without its signals
        yield process


def _relay(
    received: queue.SimpleQueue[_Received | None],
    process: subprocess.Popen[bytes],
    inside: _Witness,
    outside: _Witness,
) -> None:
    while True:
        inside.listen()
        outside.listen()
        with suppress(queue.Empty, OSError):  # there is no signal, or no command any more
            if (got := received.get(timeout=_WINDOW_S / 2)) is None:
                return
            witness = inside if os.getpgid(process.pid) == os.getpgrp() else outside
            if not witness.also_got(got.number) and not got.is_repeat:
                process.send_signal(got.number)
