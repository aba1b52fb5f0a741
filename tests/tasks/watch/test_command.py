"""`task=watch` on real scripts, which must run as they do without it."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.support.command import HARNESS, Command, free_port, run, wait_for, with_startup_code
from tests.support.ranks import LOADERS

SCRIPT = LOADERS.with_name("train_script.py")
PYTHON = sys.executable, SCRIPT
slow = pytest.mark.slow


def torchrun():
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"
    return sys.executable, *launcher, SCRIPT


def watch(folder, *command, options=(), **expectations):
    return run(folder, "task=watch", *options, "--", *command, **expectations)


def findings(result):
    return {(finding["kind"], finding["severity"]) for finding in result["audit"]["findings"]}


def weights_line(output):
    (line,) = (line for line in output.splitlines() if line.startswith("weights"))
    return line


@pytest.mark.parametrize(
    ("launcher", "options"),
    [
        (lambda: PYTHON, ["--slow-index=77"]),
        pytest.param(lambda: PYTHON, ["--workers=0"], marks=slow),
        pytest.param(lambda: PYTHON, ["--start-method=spawn", "--slow-index=77"], marks=slow),
        pytest.param(torchrun, [], marks=slow),
    ],
    ids=["forked workers", "no workers", "spawned workers", "two ranks"],
)
def test_a_sound_job_ends_with_the_same_weights(tmp_path, launcher, options):
    plain = subprocess.run([*launcher(), *options], capture_output=True, text=True, check=True)
    command = watch(tmp_path, *launcher(), *options)
    assert weights_line(command.output) == weights_line(plain.stdout)

    result, ranks = command.result, 2 if launcher is torchrun else 1
    audit, details = result["audit"], result["details"]
    assert (audit["verdict"], audit["delivered"], audit["findings"]) == ("pass", 128, [])
    listed = [(e["batches"], e["ranks"], e["is_evaluation"]) for e in details["watch"]["loaders"]]
    assert listed == [(1 + 32 // ranks, ranks, False), (6, 1, True)]
    assert result["trials"][0]["samples"] == 256 and 0 < result["metrics"]["utilization"] < 1
    assert (details.get("straggler") is not None) == (ranks == 2)
    if "--slow-index=77" in options:
        assert details["slow_samples"][0]["index"] == 77 and details["slow_samples"][0]["ms"] > 999
        assert "__getitem__ (support/train_script.py" in details["profile"][0]["function"]

    events = json.loads((command.folder / "trace.json").read_text())["traceEvents"]
    rows = [event["args"]["name"] for event in events if event["name"] == "thread_name"]
    assert rows.count("loader 0, worker 0") == ranks * ("--workers=0" not in options)
    assert sum(event["name"] == "wait for a batch" for event in events) == 32 + ranks + 6
    assert "train_script.py" in (command.folder / "report.html").read_text()


@slow
@pytest.mark.parametrize(
    ("mistake", "expected"),
    [
        ("set_epoch", {("same_order_every_epoch", "warning")}),
        ("sampler", {("duplicated", "failure")}),
        ("stream", {("duplicated", "failure")}),
    ],
)
def test_a_mistake_on_two_ranks_is_found_and_the_exit_status_stays(tmp_path, mistake, expected):
    assert findings(watch(tmp_path, *torchrun(), f"--mistake={mistake}").result) == expected


@slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_lightning_trainer_and_its_own_launcher(tmp_path, ranks):
    result = watch(tmp_path, sys.executable, SCRIPT.with_name("lightning_script.py"), ranks).result
    audit = result["audit"]
    assert (audit["verdict"], audit["delivered"], audit["findings"]) == ("pass", 128, [])
    loaders = result["details"]["watch"]["loaders"]
    assert [(e["is_evaluation"], e["ranks"], e["verdict"]) for e in loaders] == [
        (True, ranks, "pass"),  # its sanity check comes first
        (False, ranks, "pass"),
    ]


@slow
def test_input_output_status_and_sitecustomize_pass_through_and_no_secret_does(tmp_path):
    env = os.environ | with_startup_code(tmp_path, "import os; os.environ['THEIRS'] = '1'")
    check = "import os, sitecustomize; print(os.environ['THEIRS'], sitecustomize.__file__)"
    shell = f'"$0" -c "{check}"; "$0" {SCRIPT} --ending=status --hf-token hunter2hunter2'
    command = [*HARNESS, "task=watch", "hydra.run.dir=out", "--", "sh", "-c", shell, sys.executable]
    ran = subprocess.run(command, input="hi", capture_output=True, text=True, cwd=tmp_path, env=env)
    lines = ran.stdout.splitlines()
    assert lines[0] == f"1 {tmp_path / 'startup/sitecustomize.py'}"
    assert (ran.returncode, lines[-1], len(lines)) == (7, "read hi", 4)
    assert "went to waiting for data" in ran.stderr and "status 7" in ran.stderr
    written = [path.read_text() for path in tmp_path.glob("out/**/*") if path.is_file()]
    assert written and not any("hunter2" in text for text in [*written, ran.stderr])


@slow
def test_a_script_that_is_killed_leaves_its_figures(tmp_path):
    result = watch(tmp_path, *PYTHON, "--ending=kill", expect=137).result
    assert (result["error"], result["audit"]["verdict"]) == (
        "The command was killed by SIGKILL.",
        "pass",
    )


@slow
@pytest.mark.parametrize("whole_group", [False, True])
def test_a_signal_reaches_the_script_and_a_result_outlives_sigkill(tmp_path, whole_group):
    command = Command(tmp_path, "task=watch", "--", *PYTHON, "--epochs=100000", "--workers=0")
    wait_for(lambda: (command.folder / "result.json").exists() and command.result["trials"])
    if whole_group:
        os.killpg(command.process.pid, signal.SIGKILL)
    else:
        command.process.terminate()
    assert command.finish().code == (-signal.SIGKILL if whole_group else 128 + signal.SIGTERM)
    assert command.result["metrics"]["samples_per_s"]["mean"] > 0


@slow
@pytest.mark.parametrize("limit", ["watch.steps=20", "watch.seconds=1"])
def test_all_ranks_are_ended_at_one_step(tmp_path, limit):
    command = watch(tmp_path, *torchrun(), "--epochs=100000", options=[limit])
    steps = [line.split()[3] for line in command.output.splitlines() if " took " in line[:12]]
    assert len(steps) == 2 and steps[0] == steps[1]
    assert limit != "watch.steps=20" or steps[0] == "19"  # and one batch that it only looked at
    assert command.result["details"]["watch"]["was_stopped"]
    of_the_machine = "The machine was shared", "A rank has only one usable core"
    assert all(warning.startswith(of_the_machine) for warning in command.result["warnings"])


PREFETCHING_A_STREAM = """
import queue, threading
from torch.utils.data import DataLoader, IterableDataset

class Numbers(IterableDataset):
    def __iter__(self):
        return iter(range(1000))

batches, steps = queue.Queue(2), 0
threading.Thread(target=lambda: list(map(batches.put, DataLoader(Numbers()))), daemon=True).start()
try:
    while True:
        batches.get()
        steps += 1
finally:
    print("finally after", steps)
"""


@slow
def test_a_limit_reaches_the_main_thread_and_a_stream_with_new_workers_is_warned_of(tmp_path):
    (path := tmp_path / "prefetching.py").write_text(PREFETCHING_A_STREAM)
    options = "watch.steps=10", "data.rebuild=true", "backend.workers=2"
    command = watch(tmp_path / "run", sys.executable, path, options=options)
    assert "finally after 10" in command.output
    assert any(
        "changed a stream's workers from 0 to 2" in warning
        for warning in command.result["warnings"]
    )


@slow
def test_a_fault_in_the_watcher_costs_a_warning(tmp_path):
    fault = """
import sys
if sys.orig_argv[1].endswith("train_script.py"):
    import torch
    from harness.tasks.watch.loader_log import LoaderLog
    LoaderLog.end_epoch = lambda *_: 1 / 0
"""
    command = watch(tmp_path, *PYTHON, env=with_startup_code(tmp_path, fault))
    assert "took 32 steps" in command.output
    assert any("ZeroDivisionError" in warning for warning in command.result["warnings"])


@slow
def test_a_job_without_a_data_loader_is_told_where_to_go(tmp_path):
    command = watch(tmp_path, sys.executable, "-c", "print('${not} interpolated')")
    assert "${not} interpolated\n" in command.output and "watch.function" in command.output


def test_the_supervisor_does_not_import_torch():
    check = "import sys, harness.tasks.watch.task; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.slurm
@pytest.mark.parametrize("is_inside", [False, True])
def test_with_srun(tmp_path, is_inside):
    srun = "srun", "-N2", "-n2", "-p", "debug"
    ranks = f"RANK=$SLURM_PROCID WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()}"
    script = "sh", "-c", f"{ranks} exec {sys.executable} {SCRIPT} --mistake=set_epoch"
    if is_inside:
        run(tmp_path, "task=watch", "--", *script, launcher=(*srun, *HARNESS), default_folder=True)
        (path,) = tmp_path.glob("harness-outputs/slurm-*/result.json")
        result = json.loads(path.read_text())
    else:
        result = watch(tmp_path, *srun, *script).result
    assert findings(result) == {("same_order_every_epoch", "warning")}
    assert len({rank["host"] for rank in result["trials"][0]["ranks"]}) == 2


PHOTOS = """
import io, sys, numpy as np, torch
from PIL import Image
Image.new("RGB", (3000, 2000), "teal").save(photo := io.BytesIO(), "JPEG")
class Shrink:
    def __call__(self, image): return np.array(image.resize((64, 64), Image.NEAREST))
class Photos(torch.utils.data.Dataset):
    def __len__(self): return 64
    def __getitem__(self, index):
        image = Image.open(io.BytesIO(photo.getvalue())).convert("RGB")
        return Shrink()(image)
for batch in torch.utils.data.DataLoader(Photos(), 2, num_workers=1): pass
"""


@pytest.mark.parametrize("task", ["watch", pytest.param("bench", marks=slow)])
def test_a_script_gets_its_slow_line_its_cure_and_a_flame_graph(tmp_path, task):
    (script := tmp_path / "photos.py").write_text(PHOTOS)
    options = ["measure.repeats=1", "measure.epochs=1"] if task == "bench" else []
    command = run(tmp_path, f"task={task}", *options, "--", sys.executable, script)
    details = command.result["details"]
    assert details["lines"][0]["line"] == 10 and details["transforms"][0]["name"] == "decode"
    assert {line["file"].rpartition("/")[2] for line in details["lines"]} == {"photos.py"}
    assert "large_images" in [cause["cause"] for cause in details["causes"]]
    assert 'draft(\\"RGB\\", (128, 128))' in json.dumps(details["causes"])
    graph = json.loads((command.folder / "profile.speedscope.json").read_text())
    (stacks,), frames = graph["profiles"], graph["shared"]["frames"]
    assert len(stacks["samples"]) == len(stacks["weights"])
    assert any("photos.py:10" in frames[stack[0]]["name"] for stack in stacks["samples"])
