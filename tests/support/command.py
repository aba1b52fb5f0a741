"""Running the real command, and seeing that it leaves no process behind."""

import json
import os
import random
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from itertools import islice

import psutil

from tests.support.forking import ForkedPopen

HARNESS = (sys.executable, "-m", "harness")
QUICK = ("data.size=32", "batch_size=8", "backend.workers=1", "measure.repeats=1")
ONE_EPOCH = (*QUICK, "measure.epochs=1")
ENDLESS = (*QUICK, "measure.seconds=600", "measure.step_ms=5")


class Command:
    """A running command. It and its ranks are forked from a preloaded server, unless `fresh`."""

    def __init__(
        self, folder, *arguments, env=None, launcher=HARNESS, default_folder=False, fresh=False
    ):
        self.folder, self.mark = folder / "out", uuid.uuid4().hex
        folder.mkdir(parents=True, exist_ok=True)
        outputs = [f"hydra.run.dir={self.folder}", f"hydra.sweep.dir={self.folder}"]
        words = list(map(str, arguments))
        at = words.index("--") if "--" in words else len(words)
        words[at:at] = [] if default_folder else outputs
        self.log = folder / f"{self.mark}.txt"
        with self.log.open("wb") as log:
            self.process = (subprocess.Popen if fresh else ForkedPopen)(
                [*map(str, launcher), *words],
                cwd=folder,
                env=os.environ | {"TEST_MARK": self.mark} | (env or {}),
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def processes(self):
        """Every live process that the command started, wherever it has been re-parented."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self.mark:
                    found.append(process)
        return found

    def rank(self, number=0):
        """That rank's process and its workers, once they are reading."""

        def find():
            for process in self.processes():
                with suppress(psutil.Error):
                    env = process.environ()
                    if (
                        "harness.trials.rank" in process.cmdline()
                        and int(env.get("RANK", env.get("SLURM_PROCID", 0))) == number
                        and (workers := process.children())
                        and sum(workers[-1].cpu_times()[:2]) > 0.2
                    ):
                        return process, workers
            assert self.process.poll() is None, self.output
            return None

        return wait_for(find)

    def finish(self, timeout=240):
        try:
            self.code = self.process.wait(timeout)
            wait_for(lambda: not self.processes(), timeout=20)
        finally:
            for process in self.processes():
                with suppress(psutil.Error):
                    process.kill()
        return self

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def result(self):
        return json.loads((self.folder / "result.json").read_text())

    @property
    def results(self):
        paths = sorted(self.folder.glob("*/result.json"))
        return [json.loads(path.read_text()) for path in paths]


def run(folder, *arguments, expect=0, **options):
    command = Command(folder, *arguments, **options).finish()
    assert command.code == expect, command.output
    assert "Traceback" not in command.output, command.output
    return command


def wait_for(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return found


def free_ports(count):
    """Return unused ports. They lie below those that the kernel may give to another connection."""
    candidates = random.SystemRandom().sample(range(17000, 20000), 100)
    return list(islice(filter(_is_free, candidates), count))


def _is_free(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def free_port():
    return free_ports(1)[0]


def with_startup_code(folder, code):
    """An environment in which every Python process first runs `code`: a way to plant faults."""
    (folder / "startup").mkdir(parents=True)
    (folder / "startup" / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": str(folder / "startup")}
