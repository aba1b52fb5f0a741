"""A transformers script is watched and measured, unchanged."""

import sys
from pathlib import Path

import pytest

from tests.libraries.loaders import SIZE
from tests.support.command import free_port, run

pytestmark = pytest.mark.libraries
SCRIPT = Path(__file__).with_name("trainer_script.py")
# Without a GPU or this, each rank of a Trainer works alone and reads all the data.
ON_CPUS = {"ACCELERATE_USE_CPU": "true"}


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_trainer_is_watched(tmp_path, ranks):
    launcher = [sys.executable]
    if ranks > 1:
        launcher += ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
        launcher += [f"--main_process_port={free_port()}"]
    result = run(tmp_path, "task=watch", "--", *launcher, SCRIPT, tmp_path, env=ON_CPUS).result
    audit, (loader,) = result["audit"], result["details"]["watch"]["loaders"]
    assert (audit["verdict"], audit["delivered"], audit["findings"]) == ("pass", SIZE, [])
    assert (loader["ranks"], loader["epochs"], loader["batches"]) == (ranks, 3, 3 * 16 // ranks)


def test_a_trainers_loader_is_audited_on_two_ranks(tmp_path):
    script = sys.executable, SCRIPT, tmp_path
    command = run(tmp_path, "task=audit", "ranks=2", "--", *script, env=ON_CPUS)
    audit = command.result["audit"]
    assert (audit["verdict"], audit["delivered"], audit["findings"]) == ("pass", SIZE, [])


def test_steps_are_those_of_training_when_one_rank_reads_and_skips(tmp_path):
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"
    script = SCRIPT.with_name("dispatching_script.py")
    command = run(tmp_path, "task=watch", "watch.steps=40", "--", sys.executable, *launcher, script)
    assert command.output.count("took 40 steps") == 2
    (loader,) = command.result["details"]["watch"]["loaders"]
    assert (loader["number"], loader["ranks"], loader["batches"]) == (0, 2, 40)
    assert loader["place"] == "dispatching_script.py:14"
