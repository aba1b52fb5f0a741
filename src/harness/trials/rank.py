"""The process of one rank in one trial: `python -m harness.trials.rank FOLDER`."""

import os
import sys
import threading
import time
import traceback
from pathlib import Path
from pkgutil import resolve_name

import psutil

from harness.loading.backends.workers import is_worker_death, worker_died
from harness.system import trace
from harness.system.errors import HarnessError
from harness.system.placement import launcher_placement
from harness.system.processes import is_alive, kill, process_tree
from harness.system.user_code import UserCodeError
from harness.trials.protocol import (
    REPORT_FILE,
    SPEC_FILE,
    Heartbeat,
    RankContext,
    RankReport,
    TrialSpec,
    receive,
    send,
)


def main(trial_folder: Path) -> None:
    spec: TrialSpec = receive(trial_folder / SPEC_FILE)
    placement = launcher_placement()
    folder = trial_folder / str(placement.rank)
    heartbeat = Heartbeat(folder)
    os.environ[trace.FOLDER_VARIABLE] = str(folder)
    trace.trace_reading("")
    place = {
        "RANK": placement.rank,
        "WORLD_SIZE": placement.world_size,
        "LOCAL_RANK": placement.local_rank,
    }
    os.environ.update({name: str(value) for name, value in place.items()})  # for a user's code
    supervisor = psutil.Process(spec.supervisor_pid)
    threading.Thread(target=_end_with, args=(supervisor,), daemon=True).start()

    report = run_function(spec, RankContext(placement, heartbeat, spec.store))
    send(folder / REPORT_FILE, report)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1 if report.error else 0)  # tearing down torch takes a second, and can hang


def run_function(spec: TrialSpec, context: RankContext) -> RankReport:
    """Call the trial's function, and return its value or its error."""
    # Imported once the heartbeat is going, and not by spawned workers, which import this module.
    from harness.trials.rank_group import LostPeerError

    function = resolve_name(spec.function)
    try:
        value = function(context, *spec.arguments)
        return RankReport(value, memory_bytes=context.memory_bytes)
    except Exception as error:
        if not isinstance(error, UserCodeError):  # the result shows it, with secrets removed
            traceback.print_exception(error)
        return RankReport(error=_explain(error), lost_peer=isinstance(error, LostPeerError))


def _explain(error: Exception) -> HarnessError:
    if isinstance(error, HarnessError):
        return error
    if is_worker_death(error):
        return worker_died(error)
    unexpected = HarnessError(f"{type(error).__name__}: {error}")
    unexpected.details = {"traceback": "".join(traceback.format_exception(error))}
    return unexpected


def _end_with(supervisor: psutil.Process) -> None:
    """End this rank and its workers when the supervisor is gone. A killed one can't clean up."""
    while is_alive(supervisor):
        time.sleep(0.5)
    kill(process_tree(os.getpid())[1:])
    os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv.pop(1)))  # a user's code may parse the command line
