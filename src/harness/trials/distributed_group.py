"""The supervisors of a job that torchrun or srun started: one for each task.

Followers talk only to the leader, rank 0. No one blocks on the store: each wait also watches for
a farewell or a stopped heartbeat, so that a lost supervisor is named and hangs nobody.

The heartbeat is a thread, so a long call into native code can stop it. During a trial a supervisor
makes no such call, and a short silence means that it is lost. At other times it is given longer.
"""

import itertools
import os
import pickle
import re
import socket
import subprocess
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch.distributed as dist

from harness.results.result import Result
from harness.system.errors import HarnessError, InputError
from harness.system.placement import Placement, is_in_interactive_step, launcher_placement
from harness.system.threads import StoppableThread
from harness.trials.protocol import AwakeClock, StoreAddress
from harness.trials.supervisor_group import SupervisorGroup

T = TypeVar("T")

_BEAT_S = 0.5
_SILENT_S = 12  # during a trial, and at its end
_BUSY_S = 300  # at other times, such as while the data is indexed
_LEAVING_S = 3  # a launcher that has begun to end the job leaves us little time
_jobs = itertools.count()
JOIN_S = 300


class DistributedSupervisorGroup(SupervisorGroup):
    """Supervisors that agree through a key-value store, each with one rank."""

    def __init__(self, placement: Placement) -> None:
        self.ranks, self.world_size = [placement.rank], placement.world_size
        self.is_leader, self.is_node_leader = placement.rank == 0, placement.local_rank == 0
        self._rank, self._job = placement.rank, f"job-{next(_jobs)}"
        self._followers = range(1, self.world_size)
        self._store = dist.PrefixStore(self._job, job_store())
        self._round = self._trial = 0
        self._is_in_trial = False
        self._lost: set[int] = set()
        self._clock = AwakeClock()
        self._last_heard: dict[int, tuple[int, float]] = {}  # each rank's count of beats, and when
        self._heartbeat = StoppableThread("harness-heartbeat", self._beat)
        self._heartbeat.start()

    def all_gather(self, value: Any) -> list[Any]:
        self._round += 1
        name = f"round-{self._round}"
        silent_s = _SILENT_S if self._is_in_trial else _BUSY_S
        self._is_in_trial = False
        if self._lost:
            raise _lost_error(min(self._lost))
        try:
            if not self.is_leader:
                self._put(f"{name}/{self._rank}", value)
                return list(self._collect(name, [0], silent_s)[0])
            values = [value, *self._collect(name, self._followers, silent_s)]
            self._put(f"{name}/0", values)
            return values
        except dist.DistError as error:
            raise HarnessError(f"Lost the connection to rank 0: {error}") from None

    def run_together(self, work: Callable[[], T]) -> T:
        done = work()  # if it raises, the others hear of it when this supervisor leaves
        self.all_gather(None)
        return done

    def next_store(self) -> StoreAddress:
        self._trial += 1
        self._is_in_trial = True
        with suppress(dist.DistError):  # the trial then counts as aborted
            self._store.set(f"began-{self._trial}/{self._rank}", "1")
        address = store_address()
        return address._replace(prefix=f"{address.prefix}/{self._job}/trial-{self._trial}")

    def abort_trial(self) -> None:
        with suppress(dist.DistError):
            self._store.set(f"aborted-{self._trial}", "1")

    def trial_aborted(self) -> bool:
        try:
            return any(self._store.check([key]) for key in ("aborted", f"aborted-{self._trial}"))
        except dist.DistError:
            return True

    def has_lost_follower(self) -> bool:
        with suppress(dist.DistError):
            for rank in self._followers if self.is_leader else ():
                began = f"began-{self._trial}/{rank}"
                if self._is_silent(rank, _SILENT_S) and self._store.check([began]):
                    self._lost.add(rank)
        return bool(self._lost)

    def explain_interruption(self) -> HarnessError | None:
        # torchrun ends every task when one dies, so the signal may only follow from that.
        if self.is_leader:
            with suppress(dist.DistError):
                self._store.set("aborted", "1")
                self._await_farewells(self._followers, _LEAVING_S)
                if self._lost:
                    return _lost_error(min(self._lost))
        return None

    def leave(self, result: Result) -> int:
        exit_code = result.exit_code
        with suppress(dist.DistError, HarnessError):
            self._put(f"farewell/{self._rank}", (result.status, exit_code, result.error))
            self._store.set("aborted", "1")  # every trial from now on
            if self.is_leader:
                # Our store must outlive its readers.
                self._await_farewells(self._followers, _SILENT_S, key="gone")
            else:
                # A launcher ends all tasks when one fails, so wait until the result is written.
                if not self._lost:
                    exit_code = self._collect("farewell", [0], _BUSY_S)[0][1]
                self._store.set(f"gone/{self._rank}", "1")
        self._heartbeat.stopping.set()
        if self.is_leader and self._lost:
            _end_slurm_step()
        return exit_code

    def _beat(self) -> None:
        with suppress(dist.DistError):
            while not self._heartbeat.stopping.is_set():
                self._store.add(f"beats/{self._rank}", 1)
                self._heartbeat.stopping.wait(_BEAT_S)

    def _put(self, key: str, value: Any) -> None:
        self._store.set(key, zlib.compress(pickle.dumps(value)))  # type: ignore[arg-type]

    def _get(self, key: str) -> Any:
        return pickle.loads(zlib.decompress(self._store.get(key)))

    def _collect(self, name: str, ranks: Sequence[int], silent_s: float) -> list[Any]:
        """Return one value from each of these ranks, or raise if one has left or gone silent."""
        values = {}
        while waiting := [rank for rank in ranks if rank not in values]:
            for rank in waiting:
                has_left = self._store.check([f"farewell/{rank}"])
                if self._store.check([f"{name}/{rank}"]):
                    values[rank] = self._get(f"{name}/{rank}")
                elif has_left:
                    raise _farewell_error(rank, *self._get(f"farewell/{rank}"))
                elif self._is_silent(rank, silent_s):
                    self._lost.add(rank)
                    raise _lost_error(rank)
            time.sleep(0.02)
        return [values[rank] for rank in ranks]

    def _is_silent(self, rank: int, seconds: float) -> bool:
        """Say whether a rank's heartbeat has stood still for this long, or has never started."""
        beats, now = self._store.add(f"beats/{rank}", 0), self._clock.now()
        if rank not in self._last_heard or beats != self._last_heard[rank][0]:
            self._last_heard[rank] = beats, now
        return now - self._last_heard[rank][1] > (seconds if beats else JOIN_S)

    def _await_farewells(self, ranks: Iterable[int], seconds: float, key: str = "farewell") -> None:
        """Wait for these ranks to leave. One that does not answer in time is counted as lost."""
        deadline, waiting = time.monotonic() + seconds, set(ranks) - self._lost
        while waiting and time.monotonic() < deadline:
            time.sleep(0.02)
            waiting = {rank for rank in waiting if not self._store.check([f"{key}/{rank}"])}
        self._lost |= waiting


def _farewell_error(rank: int, status: Any, exit_code: int, message: str | None) -> HarnessError:
    error = HarnessError(f"Rank {rank}: {message}" if rank else message)
    error.status, error.exit_code, error.details = status, exit_code, {"failed_rank": rank}
    return error


def _lost_error(rank: int) -> HarnessError:
    error = HarnessError(
        f"Rank {rank}: its task stopped answering. It was killed or frozen, or its node was lost. "
        "See the launcher's log."
    )
    error.details = {"failed_rank": rank}
    return error


def _end_slurm_step() -> None:
    """Cancel the Slurm step. A frozen task would otherwise hold the allocation to its limit.

    An interactive step is the user's shell, and is left alone.
    """
    if "SLURM_STEP_ID" in os.environ and not is_in_interactive_step():
        step = f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}"
        # Without --signal, Slurm's controller kills the tasks. With it, scancel goes to the nodes
        # itself, and may be killed with this task before it has reached them all.
        with suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(["scancel", step], timeout=30)


def store_address() -> StoreAddress:
    env = os.environ
    prefix = f"harness/{env.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    if "SLURM_STEP_ID" in env:
        # Distinct for jobs that share a node, and below the ports that the kernel hands out.
        port = 20000 + (int(env["SLURM_JOB_ID"]) * 7 + int(env["SLURM_STEP_ID"])) % 10000
        host = env.get("MASTER_ADDR") or first_host(env["SLURM_STEP_NODELIST"])
        return StoreAddress(host, int(env.get("MASTER_PORT", port)), prefix)
    if "MASTER_ADDR" not in env or "MASTER_PORT" not in env:
        raise InputError(
            "RANK and WORLD_SIZE say that this is one of several ranks, but MASTER_ADDR and "
            "MASTER_PORT don't say where the others are. Set all four, or none."
        )
    return StoreAddress(env["MASTER_ADDR"], int(env["MASTER_PORT"]), prefix)


def first_host(nodes: str) -> str:
    """Return the first host of a Slurm list such as gpu[007-009,012],login1."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


@cache
def job_store() -> dist.Store:
    """Connect once for all the jobs of a sweep, since a second rendezvous on one port fails."""
    address = store_address()
    served_by_torchrun = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    try:
        store = dist.TCPStore(
            address.host,
            address.port,
            is_master=launcher_placement().rank == 0 and not served_by_torchrun,
            timeout=timedelta(seconds=JOIN_S),
            wait_for_workers=False,
        )
    except RuntimeError as error:
        raise HarnessError(
            f"Ranks can't meet at {address.host}:{address.port} ({str(error).splitlines()[0]}). "
            "Set MASTER_ADDR to rank 0's address and MASTER_PORT to a free port."
        ) from None
    return dist.PrefixStore(address.prefix, store)


def agreed(key: str, proposal: str) -> str:
    """Return, on every rank, the proposal of whichever rank asked first."""
    return job_store().compare_set(key, "", proposal).decode()


def count_ranks_on_this_node() -> None:
    """Set LOCAL_WORLD_SIZE and LOCAL_RANK, for a launcher that did not. Every rank must call this.

    They go into the environment, where the ranks of each trial look for them.
    """
    store, placement, node = job_store(), launcher_placement(), f"node/{socket.gethostname()}"
    try:
        if placement.rank != 0:  # rank 0 goes first, so that it leads its node
            store.wait(["leader-counted"])
        os.environ.setdefault("LOCAL_RANK", str(store.add(node, 1) - 1))
        store.set("leader-counted", "1")
        if store.add("counted", 1) == placement.world_size:
            store.set("all-counted", "1")
        store.wait(["all-counted"])
        os.environ["LOCAL_WORLD_SIZE"] = str(store.add(node, 0))
    except RuntimeError:
        raise HarnessError(
            f"WORLD_SIZE is {placement.world_size}, but not all ranks came within {JOIN_S} s. "
            "Start the command on every rank, or unset RANK and WORLD_SIZE."
        ) from None
