"""The config keys, options, flags and Python interface of the first release are still offered."""

import inspect
import json
import re

import pytest
import yaml

from harness import HarnessError, open_loader
from harness.config.compose import compose_node, register_launchers, resolved
from tests.compatibility.samples import WITHDRAWN, changed_values, ids_of, read_sample
from tests.support.command import run

DEFAULTS = read_sample("defaults-v1.json")
FLAGS = """
    --help -h --hydra-help --version --cfg -c --resolve --package -p --run -r --multirun -m
    --shell-completion -sc --config-path -cp --config-name -cn --config-dir -cd
    --experimental-rerun --info -i
"""
SITE_LAUNCHER = """\
# @package _global_
defaults:
  - slurm_gpu
  - _self_

ranks: 8
slurm:
  partition: gpu
"""
IMAGES = "data=image_folder", "data.path=images", "data.size=16", "backend.workers=0", "device=cpu"


def config_of(folder, *arguments):
    return yaml.safe_load(run(folder, "--cfg", "job", "--resolve", *arguments).output)


@pytest.mark.parametrize("overrides", DEFAULTS, ids=lambda overrides: overrides or "no overrides")
def test_every_option_and_key_is_still_offered(overrides):
    register_launchers()
    config = resolved(compose_node(overrides.split()))
    changes = changed_values(DEFAULTS[overrides], config)
    missing = {change.removesuffix(" is missing") for change in changes if "is missing" in change}
    assert missing <= {f"data.{key}" for key in WITHDRAWN if "data=custom" in overrides}


@pytest.mark.slow
def test_every_flag_is_still_offered(tmp_path):
    offered = re.findall(r"-[\w-]+", run(tmp_path, "--hydra-help").output)
    assert not set(FLAGS.split()) - set(offered)


@pytest.mark.slow
def test_help_lists_the_keys_of_a_workload(tmp_path):
    assert "duplicate_meta" in run(tmp_path, "--help", "data=motion").output


@pytest.mark.slow
def test_a_users_launcher_file_can_extend_ours(tmp_path):
    (tmp_path / "site/launcher").mkdir(parents=True)
    (tmp_path / "site/launcher/my_site.yaml").write_text(SITE_LAUNCHER)
    slurm = config_of(tmp_path, "--config-dir", "site", "launcher=my_site")["slurm"]
    assert (slurm["partition"], slurm["gpus_per_node"]) == ("gpu", 8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experiment", "key", "values"),
    [
        ("compare_backends", "name", ["torch_loader", "dali_cpu", "dali_gpu"]),
        ("scale_workers", "workers", [1, 2, 4, 8, 16]),
    ],
)
def test_an_experiment_sweeps_the_same_values(tmp_path, experiment, key, values):
    # Each job fails at once for lack of data, and still records its config.
    command = run(tmp_path, f"experiment={experiment}", "data.path=missing", expect=2)
    assert [result["config"]["backend"][key] for result in command.results] == values


@pytest.mark.slow
def test_a_run_slower_than_its_baseline_exits_with_4(folder):
    baseline = read_sample("results-v1/bench/result.json")
    baseline["metrics"]["samples_per_s"] = {"mean": 1e9, "low": 1e9, "high": 1e9}
    (folder / "fast.json").write_text(json.dumps(baseline))
    run(folder, *baseline["overrides"], "measure.repeats=1", "baseline=fast.json", expect=4)


def test_open_loader_keeps_its_signature():
    parameters = inspect.signature(open_loader).parameters
    assert next(iter(parameters.values())).kind is inspect.Parameter.VAR_POSITIONAL
    assert [parameters[name].default for name in ("rank", "world_size", "group")] == [None] * 3
    inspect.signature(open_loader).bind()


def test_the_loader_keeps_its_members_and_their_argument_names(data):
    loader = open_loader(*IMAGES, "batch_size=4", rank=0, world_size=1, group=None)
    with loader as entered:
        assert entered is loader
        assert len(loader) == 5
        assert isinstance(loader.warnings, list)
        assert loader.skipped == {}
        assert loader.describe(sample_id=0)["label"] == 0

        loader.set_epoch(epoch=2)
        state, epoch = loader.state_dict(), ids_of(loader)
        assert list(map(len, epoch)) == [4, 4, 4, 4, 3]
        loader.load_state_dict(state=state)
        assert ids_of(loader) == epoch
    loader.close()


def test_bad_settings_raise_harness_error():
    with pytest.raises(HarnessError):
        open_loader("no_such_key=1")
