"""The package works outside the checkout, where conf/ must come with it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.command import ONE_EPOCH, run

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_runs_from_an_installed_copy(tmp_path, h264, source):
    def call(*command):
        subprocess.run(list(map(str, command)), cwd=project, check=True, capture_output=True)

    project, site = tmp_path / "project", tmp_path / "site"
    for folder in ("src", "conf", "launchers"):
        shutil.copytree(ROOT / folder, project / folder)
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, project)
    if source == "wheel":
        call(sys.executable, "-m", "build", "--no-isolation")
        (requirement,) = project.glob("dist/*.whl")
    else:
        call("git", "init")
        call("git", "add", ".")
        call("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "a")
        requirement = f"git+{project.as_uri()}"
    offline = "--no-deps", "--no-index", "--no-build-isolation"
    call(sys.executable, "-m", "pip", "install", *offline, "--target", site, requirement)
    shutil.rmtree(project)

    (site / "harness/conf/experiment/installed.yaml").write_text("# @package _global_\nseed: 7")
    overrides = f"data.path={h264}", "experiment=installed", *ONE_EPOCH
    result = run(tmp_path / "elsewhere", *overrides, env={"PYTHONPATH": str(site)}).result
    assert (result["audit"]["verdict"], result["config"]["seed"]) == ("pass", 7)
