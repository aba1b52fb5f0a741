"""Starts several ranks on this machine: `python -m harness.trials.elastic FOLDER RANKS`.

torch's launcher runs in a process of its own, since it installs signal handlers and leaves them.
"""

import os
import sys
from pathlib import Path

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from harness.trials.protocol import EXITS_FILE, send


def main(folder: Path, ranks: int) -> int:
    if sys.platform == "linux":  # on a laptop, the host's name may resolve to nothing usable
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=ranks,
        run_id=folder.name,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
        monitor_interval=0.2,
        logs_specs=DefaultLogsSpecs(log_dir=str(folder / "elastic")),
    )
    try:
        elastic_launch(config, sys.executable)("-m", "harness.trials.rank", str(folder))
    except ChildFailedError as error:
        send(folder / EXITS_FILE, {rank: ended.exitcode for rank, ended in error.failures.items()})
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2])))
