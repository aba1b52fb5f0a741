"""Watching sources of batches other than a plain DataLoader, in real processes."""

import subprocess
import sys
from dataclasses import asdict

import pytest
import torch
from torch.utils.data import DataLoader

from harness.adapters.loader_settings import needs_cuda
from harness.report.advice_rows import next_step
from harness.results.result import Result
from harness.system.script import attaching_environment
from harness.tasks.watch.ending import EndingFolder
from harness.tasks.watch.figures import add_figures
from harness.tasks.watch.files import Instructions, read_figures
from harness.tasks.watch.named_function import absolute_reference, explain_unseen
from tests.support.command import run

slow = pytest.mark.slow


@pytest.fixture
def watch(tmp_path, monkeypatch):
    """Return a function that runs a script with the watcher attached, and gives its result."""
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "figures").mkdir()
    EndingFolder(folder).release(0)  # or a stopped script would wait for a supervisor

    def watch(script, function=None, steps=None, command=("train.py",)):
        (tmp_path / "train.py").write_text(script)
        reference = function and absolute_reference(function)
        instructions = Instructions(str(folder), steps, None, None, None, function=reference)
        env = attaching_environment("harness.tasks.watch.attaching", asdict(instructions), False)
        ran = subprocess.run([sys.executable, *command], env=env, capture_output=True, text=True)
        assert ran.returncode == 0 and "harness:" not in ran.stderr, ran.stderr
        result = Result(warnings=explain_unseen(function, folder) if function else [])
        add_figures(result, read_figures(folder, 0), folder)
        return result, ran.stdout

    return watch


def listed(result, *fields):
    loaders = result.details.watch.loaders
    return [tuple(getattr(loader, field) for field in fields) for loader in loaders]


UNGUARDED = """
import sys
assert "numpy" not in sys.modules
print("started")

def get_batch(
    size=4,
):
    return [0] * size

def batches():
    while True:
        yield [0] * 4

class Reader:
    def next_batch(self):
        return [0] * 4

    @staticmethod
    def draw():
        return [0] * 4

reader, stream = Reader(), batches()
try:
    for step in range(100):
        get_batch(), reader.next_batch(), reader.draw(), next(stream)
finally:
    print(step, sys.gettrace(), "torch" in sys.modules)
"""


@pytest.mark.parametrize(
    ("function", "command"),
    [
        ("train.py:get_batch", ["./train.py"]),
        ("train.py:Reader.next_batch", ["-m", "train"]),
        ("train:Reader.draw", ["-c", "import train"]),
        ("train:batches", ["-c", "import runpy; runpy.run_path('train.py')"]),
    ],
)
def test_a_function_in_a_script_without_a_guard_is_timed(watch, function, command):
    result, output = watch(UNGUARDED, function, steps=30, command=command)
    assert output == "started\n30 None False\n"
    name = function.partition(":")[2]
    assert listed(result, "number", "dataset", "batches") == [(0, name, 30)]
    assert 0 < result.details.watch.loaders[0].wait_share < 1
    assert not next_step(result)  # the tuner can't take a function over


@pytest.mark.parametrize(
    ("function", "why"),
    [
        ("train.py:get_batches", "never defined"),
        ("train.py:skipped", "never defined"),
        ("train.py:unused", "never called"),
        ("train.py:Reader", "name its method"),
        ("other:unused", "ran or imported"),
    ],
)
def test_a_function_that_gives_no_batch_is_explained(watch, function, why):
    script = "import sys\nclass Reader: ...\nif False:\n def skipped(): ...\ndef unused(): ...\n"
    result, output = watch(script + "print(sys.gettrace())", function)
    assert output == "None\n" and why in result.warnings[0]


@slow
def test_the_command_takes_a_function_and_refuses_a_missing_file(tmp_path):
    (tmp_path / "train.py").write_text(UNGUARDED)
    command = "--", "env", sys.executable, "train.py"  # so that it is not forked with torch loaded
    result = run(tmp_path, "task=watch", "watch.function=train.py:get_batch", *command).result
    assert [loader["batches"] for loader in result["details"]["watch"]["loaders"]] == [100]
    refused = run(tmp_path, "task=watch", "watch.function=trian.py:get_batch", *command, expect=2)
    assert "there is no file" in refused.output and "started" not in refused.output


PREFETCHING = """
import queue, threading, torch
ready = queue.Queue(8)

def prefetch():
    while True:
        for batch in torch.utils.data.DataLoader(range(40), 4):
            ready.put(batch)

def get_batch(split):
    return ready.get() if split == "train" else torch.zeros(4)

threading.Thread(target=prefetch, daemon=True).start()
for step in range(100):
    get_batch("train")
    if step % 10 == 5:
        with torch.no_grad():
            [get_batch("validation") for _ in range(5)]
"""


@slow
def test_the_consumer_of_a_prefetch_thread_is_timed_apart_from_validation(watch):
    result, _ = watch(PREFETCHING, "train.py:get_batch", steps=30)
    assert listed(result, "number", "batches", "is_evaluation") == [(0, 30, False), (1, 15, True)]
    assert result.details.watch.loaders[0].wait_share is not None
    assert (result.audit.verdict, result.audit.delivered) == ("pass", 40)


DALI = """
import sys
import numpy as np
from nvidia.dali import fn, pipeline_def

@pipeline_def(batch_size=4, num_threads=1, device_id=None)
def pipeline():
    return [fn.external_source(lambda: np.zeros((4, 3), np.float32)) for _ in range(2)][0], 1

bare = pipeline()
for _ in range(7):
    bare.run()
print("torch" in sys.modules)

from nvidia.dali.plugin.pytorch import DALIClassificationIterator
iterator = DALIClassificationIterator(pipeline(), size=40, auto_reset=True)
for epoch in range(2):
    for batch in iterator:
        pass
"""


@slow
def test_dalis_pipelines_and_iterators_are_each_seen_once(watch):
    result, output = watch(DALI)
    assert output == "False\n"
    assert listed(result, "number", "dataset", "place", "batches", "epochs") == [
        (0, "Pipeline", "train.py:12", 7, 1),
        (1, "DALIClassificationIterator", "train.py:16", 20, 2),
    ]


OPEN_LOADER = """
from harness import open_loader

def epochs(*overrides):
    with open_loader("data=motion", "data.generated=true", "batch_size=64", *overrides) as loader:
        for epoch in range(2):
            print(len(list(loader)), loader.workload.catalog.size)

epochs("backend.workers=1")
epochs("backend=dali_cpu")
"""


@slow
def test_open_loader_is_audited_and_its_own_pipeline_is_no_loader(watch):
    result, output = watch(OPEN_LOADER)
    steps, size = map(int, output.split()[:2])
    assert listed(result, "batches", "epochs", "verdict") == [(2 * steps, 2, "pass")] * 2
    assert result.audit.delivered == size and result.details.diagnosis.stage_ms


RESUMED = """
from torch.utils.data import IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

class Numbers(IterableDataset):
    def __iter__(self):
        yield from range(1000)

loader = StatefulDataLoader(Numbers())
state = loader.state_dict() | {"_num_yielded": 500}
loader.load_state_dict(state)
for batch in loader:
    print(int(batch))
"""


@slow
def test_a_fast_forward_is_not_counted(watch):
    result, output = watch(RESUMED, steps=20)
    assert output.split() == [str(number) for number in range(500, 520)]
    assert listed(result, "batches") == [(20,)]


COMPILED = """
import torch
from torch._dynamo import convert_frame

convert = convert_frame.ConvertFrame.__call__

def print_and_convert(self, frame, *args, **kwargs):
    print(frame.f_code.co_filename)
    return convert(self, frame, *args, **kwargs)

convert_frame.ConvertFrame.__call__ = print_and_convert

def get_batch():
    return torch.ones(4)

@torch.compile(backend="eager")
def step(batches):
    return next(batches).sum() + 1

batches = iter(torch.utils.data.DataLoader(range(40), 4))
for _ in range(10):
    step(batches)
torch.compile(lambda: get_batch() + 1, backend="eager", fullgraph=True)()
"""


@slow
def test_dynamo_leaves_the_hooks_alone(watch):
    result, output = watch(COMPILED, "train.py:get_batch")
    assert "train.py" in output and "/harness/" not in output
    assert listed(result, "batches") == [(10,)]


class OnGpu(torch.Tensor):
    is_cuda = True


def cannot_fork(samples):
    raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")


@pytest.mark.parametrize(
    ("collate", "expected"),
    [(None, False), (lambda _: {"x": torch.ones(1).as_subclass(OnGpu)}, True), (cannot_fork, True)],
)
def test_a_loader_that_needs_cuda_is_known_without_reading_from_it(collate, expected):
    reads = []

    class Counted(list):
        def __getitem__(self, index):
            reads.append(index)
            return index

    assert needs_cuda(DataLoader(Counted([0]), collate_fn=collate)) == expected
    assert not reads


EVALUATING_FIRST = """
import torch
from torch.utils.data import DataLoader

def get_batch():
    return [0]

def count(batches):
    taken.append(0)
    for _ in batches:
        taken[-1] += 1

taken = []
try:
    {}
    with torch.no_grad():
        count({})
    count({})
finally:
    print(taken)
"""
SHORT, LONG, CALLS = (
    "DataLoader(range(9))",
    "DataLoader(range(3000))",
    "get_batch() for _ in [0] * 9",
)
OPTIMIZER = "torch.optim.SGD([torch.zeros(1)])"


@slow
@pytest.mark.parametrize(
    ("parts", "taken"),
    [
        ((f"train = {LONG}", SHORT, "train"), [9, 5]),
        (("", CALLS, CALLS), [9, 5]),
        (("", SHORT, "[]"), [5]),
        (("", CALLS, "[]"), [5]),
        ((OPTIMIZER, LONG, "[]"), [2005]),
    ],
    ids=["second loader", "second call", "inference", "inference by calls", "only an optimizer"],
)
def test_a_limit_spares_a_first_evaluation_if_training_may_follow(watch, parts, taken):
    function = "train.py:get_batch" if CALLS in parts else None
    result, said = watch(EVALUATING_FIRST.format(*parts), function, steps=5)
    assert said == f"{taken}\n"
    assert any("before any training" in each for each in result.warnings) == (len(taken) == 1)


WITH_A_BLOCKED_THREAD = """
import atexit, threading, time

def get_batch():
    return [0]

atexit.register(print, "exit handler")
threading.Thread(target=lambda: (time.sleep(30), print("waited for"))).start()
while True:
    get_batch()
"""


@slow
def test_a_blocked_thread_does_not_hold_a_script_that_was_ended(tmp_path):
    (tmp_path / "train.py").write_text(WITH_A_BLOCKED_THREAD)
    options = "task=watch", "watch.steps=5", "watch.function=train.py:get_batch"
    output = run(tmp_path, *options, "--", sys.executable, "train.py").output
    assert "exit handler" in output and "threads are ended too" in output
    assert "waited for" not in output and "Traceback" not in output
