"""A result's command repeats its run from any folder, with the user's own config files."""

import json
import shlex
import shutil
import subprocess
import sys

import pytest
import yaml

from harness.report.comparison import compare
from harness.report.formatting import command_of
from harness.report.shareable import shareable
from harness.results.reading import read_result, read_results
from harness.results.result import Result
from harness.system.shipped import shipped_folder
from tests.support.command import Command, run
from tests.support.results import write_job

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a shell")

# The runs fail at once on this target, whose message shows where it was looked for.
MINE = """
defaults: [config, {override data: custom}, _self_]
batch_size: 5
data: {target: "absent.py:loader", args: {root: null}}
"""
LAUNCHER = "# @package _global_\nseed: 7\n"


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "it's a $project\t1"
    (folder / "site=1").mkdir(parents=True)
    (folder / "site=1/mine.yaml").write_text(MINE)
    (folder / "more/launcher").mkdir(parents=True)
    (folder / "more/launcher/here.yaml").write_text(LAUNCHER)
    shutil.copytree(shipped_folder("conf"), folder / "copy")
    (folder / "copy/mine.yaml").write_text(MINE)
    return folder


def as_a_shell_reads(command, folder):
    """Return the folder and the arguments that a shell in `folder` gives the harness."""
    code = "import json, os, sys; print(json.dumps([os.getcwd(), sys.argv[1:]]))"
    echo = shlex.join([sys.executable, "-c", code])
    line = command.replace("python -m harness", echo, 1)
    return json.loads(subprocess.check_output(line, shell=True, cwd=folder))


@pytest.mark.parametrize(
    "arguments",
    [
        ["-cd", "site=1", "-cn", "mine", "data.args.root='/a=b (c)'"],
        ["--config-path", "copy", "-cn=mine", "hydra.searchpath=[file://more]", "launcher=here"],
        ["--config-dir=site=1", "--config-name=mine", "--multirun", "data.args.root='a,b',c"],
    ],
    ids=["config-dir", "config-path", "sweep"],
)
def test_the_command_gives_the_same_config_from_another_folder(project, arguments):
    first = run(project, *arguments, expect=2)
    result, *_ = read_results([first.folder])[0].values()
    assert result.config["batch_size"] == 5 and "absent.py" in result.error
    folder, words = as_a_shell_reads(command_of(result), project.parent)
    assert folder == str(project)
    again = yaml.safe_load(run(project, *words, "--cfg=job", "--resolve").output)
    assert again == result.config


def test_a_script_is_run_where_it_was_typed_and_its_arguments_are_not_shared(project):
    flags = ["--config-dir=/site", "--config-name=mine", "hydra.searchpath=[file://more]"]
    config = {"data": {"command": "python train.py --key 'hunter 2'"}}
    result = Result(overrides=flags, cwd=str(project), config=config)
    script = ["--", "python", "train.py", "--key"]
    for each, value in (result, "hunter 2"), (shareable(result), "<hidden>"):
        assert as_a_shell_reads(command_of(each), "/") == [str(project), [*flags, *script, value]]


@pytest.mark.parametrize(
    ("folders", "names"), [(("/a", "/b"), ("x", "x")), (("/a", "/a"), ("x", "y"))]
)
def test_no_one_sweep_is_offered_for_runs_of_other_folders_or_configs(tmp_path, folders, names):
    for n in (0, 1):
        overrides = [f"--config-name={names[n]}", f"seed={n}"]
        changes = {"overrides": overrides, "cwd": folders[n], "details__sweep": None}
        write_job(tmp_path / str(n), [100, 130, 80], **changes)
    (group,) = compare(*read_results([tmp_path])).groups
    assert group.contenders and group.more_repeats is None


def test_a_config_that_would_not_be_run_as_meant_is_refused(project):
    first = run(project, "-cd", "site=1", "-cn", "mine", expect=2).folder
    command = command_of(read_result(first / "result.json"))
    for flag in ("--config-path", "--config-dir"):
        assert command in run(project, flag, first / ".hydra", "-cn", "config", expect=2).output
    shutil.copy(first / ".hydra/config.yaml", project / "more")
    assert "Rename it" in run(project, "-cd", "more", "-cn", "config", expect=2).output
    refused = Command(project, "-cp", "more", default_folder=True).finish()
    assert refused.code == 2 and "defaults: [config, _self_]" in refused.output
