"""The package works outside the checkout, where conf/ must come with it."""

import pytest

from tests.support.command import ONE_EPOCH, run
from tests.support.install import install


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_runs_from_an_installed_copy(tmp_path, h264, source):
    site = install(tmp_path, source)
    (site / "harness/conf/experiment/installed.yaml").write_text("# @package _global_\nseed: 7")
    overrides = f"data.path={h264}", "experiment=installed", *ONE_EPOCH
    result = run(tmp_path / "elsewhere", *overrides, env={"PYTHONPATH": str(site)}).result
    assert (result["audit"]["verdict"], result["config"]["seed"]) == ("pass", 7)
