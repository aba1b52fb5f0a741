"""The training script: `python -m benchmarks.accuracy.job CASE FOLDER VARIANT...`.

It imports what the case needs, writes the file `ready`, and reads its standard input to the end:
the causes that watch found, as JSON. Then it runs each variant in turn, and leaves each rank's
record in the folder.
"""

import gc
import json
import os
import socket
import sys
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.accuracy.cases import CASES
from benchmarks.accuracy.device import open_gpu
from benchmarks.accuracy.loop import Run

READY_FILE = "ready"
REFUSED_FILE = "refused"
_LOOPBACK = (None, "localhost", "127.0.0.1", "::1")


def record_path(folder, variant, rank):
    return folder / f"{variant}-{rank}.json"


def keep_to_loopback(folder):
    """Refuse Python's look-ups of other hosts, and connections to them.

    `running.OFFLINE` should prevent them all. A refusal is also written down, because libraries
    swallow such errors.
    """
    look_up, connect = socket.getaddrinfo, socket.socket.connect

    def check(host):
        if host not in _LOOPBACK:
            (folder / REFUSED_FILE).write_text(str(host))
            raise OSError(f"A case may reach only loopback, and not {host}.")

    def checked_look_up(host, *arguments, **options):
        check(host)
        return look_up(host, *arguments, **options)

    def checked_connect(self, address):
        if self.family != socket.AF_UNIX:
            check(address[0])
        return connect(self, address)

    socket.getaddrinfo, socket.socket.connect = checked_look_up, checked_connect


def run_rank(rank, case, folder, variants, advice):
    if case.ranks > 1:
        os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
        os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(case.ranks)))
        store = (folder / "rendezvous").as_uri()
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=case.ranks)
    gpu = open_gpu(rank) if case.uses_gpu else None
    for variant in variants:
        scratch = folder / f"{variant}-{rank}"
        scratch.mkdir()
        torch.manual_seed(0)
        run = Run(variant, scratch, folder.parent, rank, case.ranks, gpu, advice)
        case.loop(run)
        record_path(folder, variant, rank).write_text(json.dumps(run.record()))
    if case.ranks > 1:
        dist.barrier()
        dist.destroy_process_group()


def main(name, folder, *variants):
    case, folder = CASES[name], Path(folder)
    keep_to_loopback(folder)
    for module in case.needs:
        import_module(module)
    gc.collect()  # or the imports leave a full collection due, which falls in only one of the runs
    (folder / READY_FILE).touch()
    causes = json.load(sys.stdin)
    advice = next((cause for cause in causes if cause["cause"] == case.expected), None)
    if case.ranks == 1:
        run_rank(0, case, folder, variants, advice)
    else:  # forked, so that torch is imported only once
        arguments = case, folder, variants, advice
        torch.multiprocessing.start_processes(run_rank, arguments, case.ranks, start_method="fork")


if __name__ == "__main__":
    main(*sys.argv[1:])
