"""The supervisor of a watched job: its live reports, how it ends the job, and its signals."""

import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

from harness.report.comparison import compare
from harness.results.baseline import load_baseline
from harness.results.reading import read_results
from harness.results.result import Result
from harness.system import script
from harness.system.errors import InputError
from harness.tasks.watch.ending import Departure, Leaver, Stage, TimeLimit
from harness.tasks.watch.files import ProcessFigures
from harness.tasks.watch.live import LiveReport
from harness.tasks.watch.task import Ending, record_ending
from tests.support.command import HARNESS, Command, free_port, run, wait_for
from tests.support.forking import ForkedPopen

slow = pytest.mark.slow
LOOP = "import os, shutil, torch\nloader = torch.utils.data.DataLoader(range(640), 4)\n"


def saved(folder, text, name="train.py"):
    (folder / name).write_text(text)
    return sys.executable, name


def rank(batches, waited_s=None, is_evaluation=False):
    """The figures of a rank with one loader."""
    process = ProcessFigures("node-1", 0, 1, "node", 1, written_at=1000)
    process.loaders = [SimpleNamespace(number=0, batches=batches, is_evaluation=is_evaluation)]
    if waited_s:
        process.waiting_since, process.waiting_for = 1000 - waited_s, 0
    return process


@pytest.mark.parametrize(
    ("process", "is_stuck"),
    [
        (rank(0, waited_s=900), False),
        (rank(1, waited_s=900), False),
        (rank(2), False),
        (rank(50, is_evaluation=True), False),
        (rank(50, waited_s=900), True),
        (rank(50), True),
    ],
    ids=["first batch", "after a look", "first step", "only validated", "in next", "in a step"],
)
def test_the_time_limit_spares_a_slow_start(process, is_stuck):
    limit = TimeLimit(100)
    assert not limit.is_stuck([], 0)
    assert not any(limit.is_stuck([process], now) for now in (500, 659))
    assert limit.is_stuck([process], 5000) == is_stuck


def test_the_time_limit_spares_a_job_that_still_takes_batches():
    limit = TimeLimit(1)
    assert not any(limit.is_stuck([rank(20 + step)], 50 * step) for step in range(10))


def test_a_job_that_we_ended_in_next_is_reported_as_hung():
    hung, slow_to_stop = Result(), Result()
    record_ending(hung, Ending(0, True, [rank(50), rank(50, waited_s=62)]))
    assert (hung.status, hung.exit_code) == ("timeout", 1) and "62 s in next()" in hung.error
    record_ending(slow_to_stop, Ending(0, True, [rank(50)]))
    assert slow_to_stop.status == "ok" and "by force" in slow_to_stop.warnings[0]


def test_the_command_is_ended_once_every_rank_has_left_or_after_a_minute():
    first, second = Leaver(1, 2, "a"), Leaver(1, 2, "b")
    assert Departure().is_over({first: Stage.LEFT, second: Stage.LEFT}, False, 0)
    for stages in ({first: Stage.LEFT}, {first: Stage.LEFT, second: Stage.LEAVING}):
        departure = Departure()
        assert not departure.is_over({}, False, 0)
        ends = [departure.is_over(stages, False, now) for now in (100, 159, 161)]
        assert ends == [False, False, True] and departure.is_overdue


def test_a_job_without_a_loader_is_told_so_once_after_a_minute(tmp_path, capsys):
    config = SimpleNamespace(watch=SimpleNamespace(every_s=60))
    live = LiveReport(
        SimpleNamespace(config=config, result=Result(), folder=tmp_path), tmp_path / "w", 0, 0
    )
    told = []
    for now in (59, 61, 200):
        live.update(now)
        told.append("watch.function" in capsys.readouterr().err)
    assert told == [False, True, False]
    assert "The job was still running" in (tmp_path / "report.html").read_text("utf-8")
    with pytest.raises(InputError, match="has not ended"):
        load_baseline(str(tmp_path))


def test_the_path_alone_carries_the_instructions(tmp_path):
    (tmp_path / "torch.py").touch()
    (tmp_path / "echo.py").write_text("attach = print")
    instructions = {"folder": "/runs/12:30 'a'/" + "é" * 300}
    path = script.attaching_environment("echo", instructions, True)["PYTHONPATH"]
    env = {"PYTHONPATH": path, "PYTHONUTF8": "1"}
    said = subprocess.check_output([sys.executable, "-c", "import torch"], env=env, cwd=tmp_path)
    assert said.decode() == f"{instructions}\n"


STALLING = """
import os, re, signal, time, torch

class Files(torch.utils.data.Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        while index == 201 and not os.path.exists("mounted"):
            re.match("(a+)+b", "a" * 22) if WORKERS else time.sleep(0.1)  # re holds the GIL
        return index

for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG):
    signal.signal(number, lambda *_: print("my signal was taken", flush=True))
for batch in torch.utils.data.DataLoader(Files(), 4, num_workers=WORKERS):
    pass
"""


@slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stall_is_explained_once_while_the_job_runs_and_goes_on(tmp_path, workers):
    python = saved(tmp_path, STALLING.replace("WORKERS", str(workers)))
    command = Command(tmp_path, "task=watch", "watch.stall_s=2", "watch.every_s=0.5", "--", *python)
    try:
        wait_for(lambda: "is reading sample 201" in command.output, 60)
        wait_for(lambda: "50 batches" in command.output.partition("sample 201")[2], 60)
        wait_for(lambda: (command.folder / "result.json").exists() and command.result["trials"], 60)
        assert (command.result["status"], command.result["error"]) == ("running", None)
        (shown,) = compare(read_results([command.folder])[0]).runs
        assert shown.why_not_ranked == "running"
    finally:
        (tmp_path / "mounted").touch()
        command.finish()
    assert (command.code, command.result["status"]) == (0, "ok")
    assert command.output.count("reading sample 201") == 1 and "was taken" not in command.output
    assert "train.py:10 in __getitem__" in command.output
    assert "train.py:15 in <module>" in command.output


COUNTING = """
import os, signal, sys, time
if sys.argv[1:]:
    os.setpgid(0, 0)
signal.signal(signal.SIGTERM, lambda *_: os.write(1, b"got TERM\\n"))
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
print("ready", flush=True)
while True:
    time.sleep(0.001)
"""


@slow
@pytest.mark.parametrize("own_group", [[], ["own group"]])
def test_a_signal_reaches_the_script_once_however_it_is_sent(tmp_path, own_group):
    command = Command(tmp_path, "task=watch", "--", *saved(tmp_path, COUNTING), *own_group)
    wait_for(lambda: "ready" in command.output)
    harness = psutil.Process(command.process.pid)
    senders = [
        lambda: os.killpg(harness.pid, signal.SIGTERM),
        lambda: [each.terminate() for each in [harness, *harness.children(recursive=True)]],
        harness.terminate,
    ]
    try:
        for sent, send in enumerate(senders, 1):
            time.sleep(0.5)  # signals that come together count as one
            send()
            wait_for(lambda sent=sent: command.output.count("got TERM") >= sent, 20)
    finally:
        harness.send_signal(signal.SIGUSR1)  # it is passed on after any SIGTERM
    assert (command.finish().code, command.output.count("got TERM")) == (0, 3)


@slow
@pytest.mark.parametrize(
    "last_line", ["print('finally')", "print('finally', flush=True); os._exit(0)"]
)
def test_a_limit_ends_the_whole_command(tmp_path, last_line):
    saved(tmp_path, f"{LOOP}try:\n    list(loader)\nfinally:\n    {last_line}\n")
    stages = f"trap : TERM; {sys.executable} train.py | cat; touch released"
    command = run(tmp_path, "task=watch", "watch.steps=5", "--", "sh", "-c", stages)
    assert "finally\n" in command.output and not (tmp_path / "released").exists()
    assert command.result["details"]["watch"]["was_stopped"]


ONE_READER = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, steps = dist.get_rank(), 0
group = dist.new_group([0, 1]) if KEEPS_A_GROUP else None
batches = iter(torch.utils.data.DataLoader(range(4000), 4)) if rank == 0 else None
try:
    while True:
        dist.broadcast(next(batches) if batches else torch.zeros(4, dtype=torch.long), 0, group)
        steps += 1
finally:
    print(f"rank {rank} ended after {steps}\\n", end="", flush=True)
"""


@slow
@pytest.mark.parametrize("keeps_a_group", [False, True])
def test_a_rank_that_reads_no_data_ends_cleanly_too(tmp_path, keeps_a_group):
    saved(tmp_path, ONE_READER.replace("KEEPS_A_GROUP", str(keeps_a_group)))
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"
    command = run(
        tmp_path, "task=watch", "watch.steps=20", "--", sys.executable, *torchrun, "train.py"
    )
    assert all(f"rank {rank} ended after 20" in command.output for rank in (0, 1))
    assert not any("force" in warning for warning in command.result["warnings"])


@slow
def test_the_default_folder_is_not_the_scripts_and_a_report_finds_it(tmp_path):
    python = saved(tmp_path, f"{LOOP}os.mkdir('outputs')\nlist(loader)\n")
    run(tmp_path, "task=watch", "--", *python, default_folder=True)
    assert not any((tmp_path / "outputs").iterdir())
    run(tmp_path, "task=report", "report.out=page.html", default_folder=True)
    assert "train.py" in (tmp_path / "page.html").read_text()


@slow
@pytest.mark.parametrize("task", [["task=watch"], ["measure.repeats=1", "measure.epochs=1"]])
def test_a_script_that_deletes_the_output_folder_is_still_measured(tmp_path, task):
    python = saved(tmp_path, f"{LOOP}shutil.rmtree('out')\nlist(loader)\n")
    assert run(tmp_path, *task, "--", *python).result["metrics"]["samples_per_s"]["mean"] > 0


@slow
@pytest.mark.parametrize("status", [0, 7])
def test_output_that_cannot_be_written_leaves_the_exit_status(tmp_path, status):
    blocking = "shutil.rmtree('out'); open('out', 'w').close()"
    python = saved(tmp_path, f"{LOOP}{blocking}\nlist(loader)\nraise SystemExit({status})\n")
    with open("/dev/full" if status and os.path.exists("/dev/full") else os.devnull, "w") as full:
        reading, writing = os.pipe()
        os.close(reading)
        words = [*HARNESS, "task=watch", "hydra.run.dir=out", "--", *python]
        process = ForkedPopen(words, cwd=tmp_path, stderr=full if status else writing)
        os.close(writing)
    assert process.wait(120) == status


ON_TWO_NODES = """
import os, sys, time, torch, torch.distributed as dist
rank = int(os.environ["SLURM_PROCID"])
dist.init_process_group("gloo", f"tcp://127.0.0.1:{sys.argv[1]}", rank=rank, world_size=2)

class Files(torch.utils.data.Dataset):
    def __len__(self):
        return 640

    def __getitem__(self, index):
        time.sleep(5 if index == 21 else 0)
        return index

batches = iter(torch.utils.data.DataLoader(Files(), 4, num_workers=1)) if rank else None
try:
    while True:
        dist.broadcast(next(batches) if batches else torch.zeros(4, dtype=torch.long), 1)
finally:
    print("finally", flush=True)
"""


@pytest.mark.slurm
def test_a_stall_and_a_limit_on_other_nodes(tmp_path):
    saved(tmp_path, ON_TWO_NODES)
    stages = f"{sys.executable} train.py {free_port()}; touch released"
    srun = "srun", "-N2", "-n2", "-p", "debug", "sh", "-c", stages
    command = run(tmp_path, "task=watch", "watch.steps=20", "watch.stall_s=1", "--", *srun)
    assert "is reading sample 21" in command.output and command.output.count("finally\n") == 2
    assert not (tmp_path / "released").exists()
    wait_for(lambda: not subprocess.check_output(["squeue", "--noheader"]), 30)


def test_the_time_limit_starts_again_after_a_first_evaluation():
    limit = TimeLimit(100)
    assert not limit.is_stuck([rank(50, is_evaluation=True)], 0)
    stuck = [limit.is_stuck([rank(20)], now) for now in (500, 659, 661)]
    assert stuck == [False, False, True]
