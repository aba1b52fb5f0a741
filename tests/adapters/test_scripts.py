"""`bench`, `audit` and `tune` take the loader out of a script."""

import shlex
import sys

import pytest
from torch.utils.data import DataLoader, Subset

from harness.adapters.script import _Snapshot
from harness.config.secrets import command_to_show
from harness.system import script
from harness.system.user_code import find
from tests.support.command import HARNESS, Command, run
from tests.support.ranks import LOADERS

SCRIPT = LOADERS.with_name("train_script.py")
ONE_EPOCH = "measure.epochs=1", "measure.repeats=1"


@pytest.mark.slow
@pytest.mark.parametrize(("options", "samples"), [((), 128), (("data.pick=1",), 24)])
def test_a_loader_is_timed_in_place_of_training(tmp_path, options, samples):
    command = run(tmp_path, *ONE_EPOCH, *options, "--", sys.executable, SCRIPT, "--workers", "2")
    assert command.result["trials"][0]["samples"] == samples
    log = (command.folder / "logs/script.log").read_text()
    assert "took" not in log  # its `finally` never ran


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "kinds"), [((), []), (("--mistake=set_epoch",), ["same_order_every_epoch"])]
)
def test_a_torchrun_script_is_audited_on_its_ranks(tmp_path, mistake, kinds):
    command = run(tmp_path, "task=audit", "--", *TORCHRUN, SCRIPT, *mistake)
    audit = command.result["audit"]
    assert (command.result["env"]["world_size"], audit["delivered"]) == (2, 128)
    assert [finding["kind"] for finding in audit["findings"]] == kinds


@pytest.mark.slow
def test_lightnings_training_loader_is_found_and_audited(tmp_path):
    lightning = sys.executable, SCRIPT.with_name("lightning_script.py"), 2
    audit = run(tmp_path, "task=audit", "ranks=2", "--", *lightning).result["audit"]
    assert (audit["verdict"], audit["delivered"], audit["findings"]) == ("pass", 128, [])


KEEPS_ITS_ITERATOR = """
from torch.utils.data import DataLoader

class Kept(DataLoader):
    def __init__(self):
        super().__init__(range(64), 8)
        self.iterator = super().__iter__()

    def __iter__(self):
        yield from self.iterator

list(DataLoader(range(5)))
list(Kept())
"""


@pytest.mark.slow
@pytest.mark.parametrize("pick", ["1", "kept.py:7"])
def test_a_loader_that_iterates_while_it_is_built_is_built_first(tmp_path, pick):
    (path := tmp_path / "kept.py").write_text(KEEPS_ITS_ITERATOR)
    options = *ONE_EPOCH, f"data.pick={pick}"
    command = run(tmp_path / "run", *options, "--", sys.executable, path)
    assert command.result["trials"][0]["samples"] == 64


@pytest.mark.slow
def test_a_pick_that_never_comes_lists_the_loaders(tmp_path):
    command = run(tmp_path, *ONE_EPOCH, "data.pick=5", "--", sys.executable, SCRIPT, expect=2)
    assert "data.pick=1 (Plain of 24 samples, at train_script.py:" in command.output


STARTS_ONCE = """
import os, sys, time, torch
from torch.utils.data import DataLoader, DistributedSampler

class Files:
    def __init__(self):
        self.cache = {}

    def __len__(self):
        return 64

    def __getitem__(self, index):
        if "hang" in sys.argv and (torch.utils.data.get_worker_info() or 0) and RANK == "1":
            time.sleep(600)
        assert self.cache.setdefault("reader", os.getpid()) == os.getpid()
        return index

RANK = os.environ.get("RANK", "0")
os.mkdir(f"started-{RANK}")
sampler = None
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    sampler = DistributedSampler(Files())
    sampler.set_epoch(0)
try:
    list(DataLoader(Files(), 8, sampler=sampler))
finally:
    os.mkdir("went-on")
"""
WAITS_FOR_DATA = """
class Files:
    def __len__(self):
        return 30

    def __getitem__(self, index):
        time.sleep(0.02)
        return index

for batch in torch.utils.data.DataLoader(Files()):
    time.sleep(0.01)
"""
KEEPS_STATE = """
import functools, sys

HANDLE, SEEN = None, {}

@functools.cache
def read(index):
    return index

class Store:
    shared = None

    def __init__(self):
        self.file, self.slots = None, [None] * 5000

class Files:
    def __init__(self):
        self.stores = {"train": Store()}

    def __getitem__(self, index):
        global HANDLE
        store = self.stores["train"]
        HANDLE = SEEN[index] = Store.shared = store.file = store.slots[0] = read(index) + 1

    def state(self):
        store = self.stores["train"]
        return HANDLE, len(SEEN), Store.shared, store.file, store.slots[0], read.cache_info()
"""
PREFETCHES = """
import contextlib, queue, threading, torch

batches = queue.Queue()
loader = torch.utils.data.DataLoader(range(64), 8)
threading.Thread(target=lambda: list(map(batches.put, loader)), daemon=True).start()
with contextlib.suppress(queue.Empty):
    while True:
        batches.get(timeout=1)
open("model.pt", "w")
"""
RESUMES = """
from torchdata.stateful_dataloader import StatefulDataLoader

earlier, loader = (StatefulDataLoader(list(range(64)), 8) for _ in range(2))
next(iter(earlier))
loader.load_state_dict(earlier.state_dict())
list(loader)
"""
TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"


def traces(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_dir() and path.name != "out")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "options", "words", "launcher"),
    [
        (1, (), ("sh", "-c", f"{sys.executable} once.py; mkdir next-stage"), HARNESS),
        (2, (), (*TORCHRUN, "once.py"), HARNESS),
        (2, ("ranks=2",), (sys.executable, "once.py"), HARNESS),
        (2, (), (sys.executable, "once.py"), (*TORCHRUN, "-m", "--", "harness")),
    ],
    ids=["a shell", "torchrun", "our ranks", "torchrun around the harness"],
)
def test_all_repeats_run_in_one_start(tmp_path, ranks, options, words, launcher):
    (tmp_path / "once.py").write_text(STARTS_ONCE)
    options = "measure.epochs=1", "measure.repeats=3", *options
    result = run(tmp_path, *options, "--", *words, launcher=launcher).result
    assert [trial["samples"] for trial in result["trials"]] == [64] * 3
    assert result["env"]["world_size"] == len(result["trials"][0]["ranks"]) == ranks
    assert traces(tmp_path) == [f"started-{rank}" for rank in range(ranks)]


@pytest.mark.slow
def test_a_sweep_shares_one_start_and_each_trial_gets_the_dataset_as_it_was_built(tmp_path):
    (tmp_path / "once.py").write_text(STARTS_ONCE)
    options = "--multirun", *ONE_EPOCH, "data.rebuild=true", "backend.workers=0,1"
    results = run(tmp_path, *options, "--", sys.executable, "once.py").results
    assert [(each["status"], each["details"]["workers"]) for each in results] == [
        ("ok", 0),
        ("ok", 1),
    ]


@pytest.mark.slow
def test_the_ranks_outlive_a_trial_that_hangs(tmp_path):
    (tmp_path / "once.py").write_text(STARTS_ONCE)
    options = "--multirun", *ONE_EPOCH, "data.rebuild=true", "backend.workers=1,0", "ranks=2"
    words = "measure.timeout_s=5", "--", sys.executable, "once.py", "hang"
    hung, fine = Command(tmp_path, *options, *words).finish().results
    assert (hung["status"], hung["details"]["failed_rank"]) == ("timeout", 1)
    assert (fine["status"], fine["trials"][0]["samples"]) == ("ok", 64)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("print('This run exists.')", "without iterating a torch DataLoader"),
        ("raise SystemExit('This run exists.')", "exited with status 1"),
    ],
)
def test_a_script_that_ends_early_is_quoted(tmp_path, code, message):
    error = run(tmp_path, "--", sys.executable, "-c", code, expect=2).result["error"]
    assert message in error and error.endswith("This run exists.")


def test_a_commands_secrets_are_never_shown(monkeypatch):
    monkeypatch.setenv(script.VARIABLE, "")
    line = "env HF_TOKEN=abc python t.py --api-key k1 --url=s3://me:pw@host --eos-token abcd --k12"
    script.set_command(line.split())
    assert command_to_show().replace("'", "").replace("<redacted>", "*") == (
        "env HF_TOKEN=* python t.py --api-key * --url=s3://me:*@host --eos-token abcd --k12"
    )


@pytest.mark.slow
def test_the_tune_command_that_a_watch_prints_runs_in_one_start(tmp_path):
    script_text = "import time, torch\nprint(file=open('starts', 'a'))\n" + WAITS_FOR_DATA
    (tmp_path / "slow.py").write_text(script_text)
    watched = run(tmp_path, "task=watch", "--", "sh", "-c", f"{sys.executable} 'slow.py'")
    (line,) = (line for line in watched.output.splitlines() if "harness task=tune" in line)
    words = shlex.split(line.partition("harness ")[2])
    tune = run(tmp_path, "tune.seconds=0.3", "tune.budget_s=20", *words).result["details"]["tune"]
    assert tune["trials"][0]["outcome"] == "ok" and len(tune["trials"]) > 1
    assert (tmp_path / "starts").read_text() == "\n\n"  # the watch's and the tuner's


def test_caches_and_handles_are_put_back_wherever_the_users_code_keeps_them(tmp_path):
    (tmp_path / "lazy.py").write_text(KEEPS_STATE)
    module = find("data.target", f"{tmp_path / 'lazy.py'}:sys").modules["lazy"]
    dataset = module.Files()
    snapshot = _Snapshot(DataLoader(Subset(dataset, [0])))
    before = dataset.state()
    dataset[0]
    assert all(old != new for old, new in zip(before, dataset.state(), strict=True))
    snapshot.restore()
    assert dataset.state() == before


@pytest.mark.slow
def test_the_main_thread_is_held_while_a_prefetch_thread_is_measured(tmp_path):
    (tmp_path / "train.py").write_text(PREFETCHES)
    command = run(
        tmp_path, "measure.seconds=2", "measure.repeats=1", "--", sys.executable, "train.py"
    )
    assert command.result["status"] == "ok" and not (tmp_path / "model.pt").exists()


@pytest.mark.slow
def test_a_resumed_script_is_audited_on_whole_epochs(tmp_path):
    (tmp_path / "train.py").write_text(RESUMES)
    audit = run(tmp_path, "task=audit", "data.pick=1", "--", sys.executable, "train.py").result[
        "audit"
    ]
    assert (audit["verdict"], audit["delivered"]) == ("pass", 64)
