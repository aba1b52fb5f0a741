"""Runs the user's command once, and has its own ranks run the trials of a bench, audit or tune.

The command may start its ranks in any way and on any node, so they talk to the supervisor through
a folder beside the result:

    alive           The supervisor rewrites it every second. The ranks exit when that stops.
    passed-RANK     The loaders that a rank has iterated which were not the chosen one.
    ready-HOST-PID  A rank has reached the chosen loader.
    trial-N/        As for any trial (see protocol.py). `abort` in it ends the trial early, and
                    each rank adds `idle` to its subfolder once it can take the next.
"""

import atexit
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from harness.storage.outputs import LOG_HEADER, free_path
from harness.system.errors import DeadlineError, HarnessError, InputError
from harness.system.placement import launcher_placement
from harness.system.processes import is_alive, kill, process_tree
from harness.system.progress import Progress
from harness.system.script import Command, attaching_environment, require_command, start_command
from harness.system.threads import StoppableThread
from harness.trials.blame import STALL_S
from harness.trials.protocol import (
    ABORT_FILE,
    ALIVE_FILE,
    IDLE_FILE,
    REPORT_FILE,
    AwakeClock,
    ReadyRank,
    ScriptInstructions,
    StoreAddress,
    has_file,
    receive,
)
from harness.trials.supervisor_group import SupervisorGroup

_POLL_S = 0.05
_STARTING_S = 1800  # that a command has to reach its loader, unless measure.timeout_s is longer
_RECOVERY_S = 30  # that a rank has to leave a trial that was aborted
_ENDING_S = 10
_QUOTED_LINES, _QUOTED_BYTES = 15, 4000

# The jobs of a sweep share a command, if they choose the same loader on the same number of ranks.
_started: dict[tuple[str | None, int], "ScriptJob"] = {}


def script_job(
    supervisors: SupervisorGroup,
    pick: str | None,
    folder: Path,
    timeout_s: float | None,
    progress: Progress,
) -> "ScriptJob":
    """Return the user's command with all its ranks at the chosen loader. Start it if need be."""
    key = pick, supervisors.world_size
    if key not in _started:
        end_script_jobs()  # it holds the GPUs and the port that the next one needs
        port = supervisors.all_gather(_free_port())[0]
        job = _started[key] = ScriptJob(supervisors, pick, folder, port)
        limit_s = max(timeout_s or 0, _STARTING_S)
        supervisors.run_together(lambda: job.wait_for_ranks(limit_s, progress))
    _started[key].require_usable()
    return _started[key]


@atexit.register
def end_script_jobs() -> None:
    while _started:
        _started.popitem()[1].close()


class ScriptJob:
    """The user's running command, as one supervisor sees it."""

    def __init__(
        self, supervisors: SupervisorGroup, pick: str | None, output: Path, port: int
    ) -> None:
        self.ready: list[ReadyRank] = []  # this supervisor's, in order of rank
        self._supervisors, self._trials = supervisors, 0
        self._failure: HarnessError | None = None  # why it can run no more trials
        is_alone = len(supervisors.ranks) == supervisors.world_size
        (output / "logs").mkdir(exist_ok=True)
        name = "script.log" if is_alone else f"script-rank-{supervisors.ranks[0]}.log"
        self.log = free_path(output / "logs" / name)
        self.log.write_text(LOG_HEADER)
        self._folder = Path(tempfile.mkdtemp(prefix=".harness-script-", dir=output))
        (self._folder / ALIVE_FILE).touch()

        instructions = ScriptInstructions(
            str(self._folder), pick, socket.gethostname(), os.getpid()
        )
        env = attaching_environment("harness.trials.script_rank", instructions._asdict(), True)
        env["WANDB_MODE"] = "disabled"  # a trial is no run of the user's
        env.setdefault("PYTHONUNBUFFERED", "1")  # the script is never given time to flush
        command = _on_our_ranks(require_command(), supervisors, env, port)
        try:
            with self.log.open("ab") as log:
                self._process = start_command(
                    command,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
        except HarnessError:
            shutil.rmtree(self._folder)
            raise
        self._alive = StoppableThread("harness-alive", self._keep_alive)
        self._alive.start()

    @property
    def ranks(self) -> list[int]:
        return [each.rank for each in self.ready]

    @property
    def world_size(self) -> int:
        return self.ready[0].world_size

    def wait_for_ranks(self, timeout_s: float, progress: Progress) -> None:
        """Wait until all of this supervisor's ranks are at the loader. If not, end the command."""
        try:
            self._wait_for_ranks(timeout_s, progress)
        except HarnessError as error:
            self._fail(error)
            raise

    def _wait_for_ranks(self, timeout_s: float, progress: Progress) -> None:
        supervisors, clock = self._supervisors, AwakeClock()
        deadline, count = clock.now() + timeout_s, 0
        while True:
            status = self._process.poll()
            self.ready = sorted(map(receive, self._folder.glob("ready-*")))
            if len(set(self.ranks)) < len(self.ranks):
                remedy = "Run one job at a time, and give each of its processes a RANK."
                if supervisors.world_size > 1:
                    remedy = "If the command starts its own ranks, leave ranks and nodes out."
                raise InputError(f"Several processes of the command have the same rank. {remedy}")
            share = len(supervisors.ranks) / supervisors.world_size
            if self.ready and len(self.ready) >= round(share * self.world_size):
                return
            if status is not None:
                raise self._ended_early(status)
            if len(self.ready) > count:
                count, deadline = len(self.ready), min(deadline, clock.now() + STALL_S)
            if clock.now() > deadline:
                raise self._overdue(timeout_s)
            progress.update("Starting the script", 0, None)
            time.sleep(_POLL_S)

    def _ended_early(self, status: int) -> HarnessError:
        choices = next((receive(path) for path in sorted(self._folder.glob("passed-*"))), None)
        if status:
            message = f"The command exited with status {status} before it iterated its loader."
        elif choices:
            message = (
                f"The script ended without iterating such a loader. Choose: {'; '.join(choices)}."
            )
        else:
            message = (
                "The command ended without iterating a torch DataLoader. To measure another kind "
                "of loader, name it with data=custom data.target=file.py:name."
            )
        return InputError(message + self._last_output())

    def _overdue(self, timeout_s: float) -> HarnessError:
        if self.ready:
            message = (
                f"Only {len(self.ready)} of {self.world_size} ranks reached the loader. If the "
                "others read no data, use task=watch. If they are on other nodes, set "
                "hydra.run.dir to a folder that all nodes share. If some ranks run an earlier "
                "loader, choose this one by its place, as in data.pick=train.py:42."
            )
        else:
            message = (
                f"The command did not iterate a torch DataLoader within {timeout_s:g} s. If its "
                "start-up takes longer, raise measure.timeout_s."
            )
        return DeadlineError(message + self._last_output())

    def _last_output(self) -> str:
        if not self.log.exists():
            return f" Its output is lost, since {self.log} was deleted."
        with self.log.open("rb") as log:
            log.seek(max(len(LOG_HEADER), self.log.stat().st_size - _QUOTED_BYTES))
            lines = log.read().decode(errors="replace").strip().splitlines()[-_QUOTED_LINES:]
        quoted = "".join(f"\n  {line}" for line in lines)
        return f"\nIts last output, from {self.log}:{quoted}" if lines else " It printed nothing."

    def require_usable(self) -> None:
        if self._failure:
            raise self._failure

    def new_trial(self) -> tuple[Path, StoreAddress | None]:
        """Return the next trial's folder, and where its ranks meet if all of them are ours."""
        folder = self._folder / f"trial-{self._trials}"
        self._trials += 1
        folder.mkdir()
        first = self.ready[0]
        if first.store_port is None:
            return folder, None
        is_one_host = all(each.host == first.host for each in self.ready)
        host = "127.0.0.1" if is_one_host else first.host
        return folder, StoreAddress(host, first.store_port, folder.name)

    # These two stand in for a `ProcessGroup`'s, for the latest trial.

    def wait(self, seconds: float) -> int | None:
        """Return the trial's exit code, or None if it does not end within this time."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            status = self._process.poll()
            reports = [receive(folder / REPORT_FILE) for folder in self._rank_folders()]
            if any(report and report.error for report in reports):
                return 1
            if all(reports):
                return 0
            if status is not None:
                return status
            time.sleep(_POLL_S)
        return None

    def end(self, leaders: Iterable[int]) -> None:
        """Bring every rank out of the trial. If one does not come, end the command."""
        (self._rank_folders()[0].parent / ABORT_FILE).touch()
        is_leaving = isinstance(sys.exc_info()[1], KeyboardInterrupt)
        deadline = time.monotonic() + (0 if is_leaving else _RECOVERY_S)
        while not all(has_file(folder / IDLE_FILE) for folder in self._rank_folders()):
            if self._process.poll() is not None or time.monotonic() > deadline:
                self._fail(
                    HarnessError(
                        "An earlier trial crashed or hung the script, which is not started twice."
                    )
                )
                return
            time.sleep(_POLL_S)

    def _rank_folders(self) -> list[Path]:
        return [self._folder / f"trial-{self._trials - 1}" / str(rank) for rank in self.ranks]

    def _keep_alive(self) -> None:
        """Write the command's process group, and a time that shows that we are still here."""
        while not self._alive.stopping.is_set():
            with suppress(OSError):  # a rank makes the folder again, if the script has deleted it
                (self._folder / ALIVE_FILE).write_text(f"{self._process.pid} {time.time()}")
            self._alive.stopping.wait(1)

    def _fail(self, error: HarnessError) -> None:
        self._failure = error
        self.close()

    def close(self) -> None:
        """End the whole command, so that no shell goes on to its next stage."""
        if not self._folder.exists() and self._process.poll() is not None:
            return
        self._alive.stopping.set()
        self._alive.join()
        processes = process_tree(self._process.pid) if self._process.poll() is None else []
        # With SIGTERM, srun cancels its step and gives its allocation back. With SIGKILL it can't.
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGTERM)
        with suppress(OSError):
            (self._folder / ALIVE_FILE).unlink()
        deadline = time.monotonic() + _ENDING_S
        while any(map(is_alive, processes)) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        kill(processes)
        self._process.poll()
        shutil.rmtree(self._folder, ignore_errors=True)


def _on_our_ranks(
    command: Command, supervisors: SupervisorGroup, env: dict[str, str], port: int
) -> Command:
    """Return the command that gives the ranks which `ranks`, `nodes` or our launcher ask for.

    Where a launcher started the harness, the command is one rank, and `env` gets its variables.
    """
    if supervisors.world_size == 1:
        return command
    if len(supervisors.ranks) == supervisors.world_size:
        if sys.platform == "linux":  # on a laptop, the host's name may resolve to nothing usable
            env.setdefault("GLOO_SOCKET_IFNAME", "lo")
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
        torchrun += [f"--nproc-per-node={supervisors.world_size}", f"--master-port={port}"]
        return command._replace(words=[*torchrun, *command.words])
    from harness.trials.distributed_group import store_address  # brings in torch

    place = launcher_placement()
    env.pop("TORCHELASTIC_USE_AGENT_STORE", None)  # that store is the supervisors'
    env |= {
        "RANK": str(place.rank),
        "WORLD_SIZE": str(place.world_size),
        "LOCAL_RANK": str(place.local_rank),
        "LOCAL_WORLD_SIZE": str(place.local_size),
        "MASTER_ADDR": store_address().host,
        "MASTER_PORT": str(port),
    }
    return command


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
