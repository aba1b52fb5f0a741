"""`bench`, `audit` and `tune` take the loader out of a script."""

import sys

import pytest

from harness import HarnessError
from harness.config.secrets import command_to_show
from harness.system import script
from tests.support.command import run
from tests.support.ranks import LOADERS

SCRIPT = LOADERS.with_name("train_script.py")
ONE_EPOCH = "measure.epochs=1", "measure.repeats=1"


@pytest.mark.slow
@pytest.mark.parametrize(("options", "samples"), [((), 128), (("data.pick=1",), 24)])
def test_a_loader_is_timed_in_place_of_training(tmp_path, options, samples):
    command = run(tmp_path, *ONE_EPOCH, *options, "--", sys.executable, SCRIPT, "--workers", "2")
    assert command.result["trials"][0]["samples"] == samples
    log = (command.folder / "logs/trial-0.log").read_text()
    assert "took" not in log  # its `finally` never ran


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "kinds"), [((), []), (("--mistake=set_epoch",), ["same_order_every_epoch"])]
)
def test_a_torchrun_script_is_audited_on_its_ranks(tmp_path, mistake, kinds):
    command = run(tmp_path, "task=audit", "--", "torchrun", "--nproc_per_node", 2, SCRIPT, *mistake)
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


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "python3.11 -u -W ignore train_script.py -m 1",
            ("train_script.py", False, ["-m", "1"], None),
        ),
        ("python -m pkg.train --lr=1", ("pkg.train", True, ["--lr=1"], None)),
        ("./train_script.py a", ("./train_script.py", False, ["a"], None)),
        ("torchrun --standalone --nproc-per-node 4 -m train a", ("train", True, ["a"], 4)),
        (
            "python -m torch.distributed.run --nproc_per_node=2 train_script.py",
            ("train_script.py", False, [], 2),
        ),
    ],
)
def test_the_script_in_a_command(line, expected):
    assert script.python_script(script.Command(line.split(), str(SCRIPT.parent)))[:4] == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bash run.sh", "can't run bash.*ranks=8 -- python train.py"),
        ("torchrun --nnodes 2 train_script.py", "can't run torchrun with these options"),
        ("python -c pass", "can't run python -c"),
        ("python absent.py", "no file .*absent.py"),
    ],
)
def test_a_command_that_names_no_script_is_refused(line, message):
    with pytest.raises(HarnessError, match=message):
        script.python_script(script.Command(line.split(), str(SCRIPT.parent)))


def test_a_commands_secrets_are_never_shown(monkeypatch):
    monkeypatch.setenv(script.VARIABLE, "")
    line = "env HF_TOKEN=abc python t.py --api-key k1 --url=s3://me:pw@host --eos-token abcd --k12"
    script.set_command(line.split())
    assert command_to_show().replace("'", "").replace("<redacted>", "*") == (
        "env HF_TOKEN=* python t.py --api-key * --url=s3://me:*@host --eos-token abcd --k12"
    )
