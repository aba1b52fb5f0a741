"""The shortcuts that make the tests fast give what the slow way gives."""

import json
import os
import subprocess
import sys

import pytest
from omegaconf import OmegaConf

from harness.config.compose import register_schemas, without_hydra
from harness.config.hydra_private import load_config
from harness.system.shipped import shipped_folder
from tests.support.command import with_startup_code
from tests.support.composing import from_cached_groups
from tests.support.forking import ForkedPopen

DESCRIBES_ITSELF = """
import json, os, sys, psutil
me = psutil.Process()
print(json.dumps({
    "arguments": [sys.argv, sys.orig_argv, [word for word in me.cmdline() if word]],
    "environment": [me.environ()["MINE"], os.environ["MINE"], os.environ["FROM_STARTUP"]],
    "place": [os.getcwd(), sys.path, __name__, os.getppid(), os.getsid(0) == os.getpid()],
    "imported": sorted({"cv2", "harness", "torch"} & set(sys.modules)),
    "is_forked": "jinja2" in sys.modules,
}))
sys.exit(7)
"""


@pytest.mark.skipif(
    sys.platform != "linux" or "HARNESS_TEST_FRESH" in os.environ, reason="nothing is forked"
)
@pytest.mark.parametrize(
    "words",
    [["mine.py"], ["-u", "-m", "mine"], ["-c", DESCRIBES_ITSELF]],
    ids=["file", "module", "code"],
)
def test_a_forked_process_looks_like_a_fresh_one(tmp_path, words):
    (tmp_path / "mine.py").write_text(DESCRIBES_ITSELF)
    env = with_startup_code(tmp_path, "import os; os.environ['FROM_STARTUP'] = '1'")
    options = {"cwd": tmp_path, "env": os.environ | env | {"MINE": "é"}, "start_new_session": True}
    seen = []
    for start in (subprocess.Popen, ForkedPopen):
        with start([sys.executable, *words, "a b"], stdout=subprocess.PIPE, **options) as process:
            seen.append(json.load(process.stdout))
        assert process.returncode == 7
    fresh, forked = seen
    assert (fresh.pop("is_forked"), forked.pop("is_forked")) == (False, True)
    assert forked == fresh


@pytest.mark.parametrize(
    "overrides",
    [
        ["batch_size=3", "data.path='/a b'", "seed=${batch_size}"],
        ["data.target=a.py:b", "data=custom", "+data.args.sizes=[1,2]", "task=audit"],
        ["backend.workers=1", "backend=dali_cpu", "backend.workers=2", "data=image_folder"],
    ],
)
def test_cached_groups_give_hydras_own_config(overrides):
    register_schemas()
    folder = shipped_folder("conf")
    from_cached_groups(folder, [*overrides, "measure.repeats=9"])  # must leave no trace
    cached, usual = (
        without_hydra(load(folder, overrides)) for load in (from_cached_groups, load_config)
    )
    assert OmegaConf.to_yaml(cached) == OmegaConf.to_yaml(usual)
    assert OmegaConf.to_object(cached) == OmegaConf.to_object(usual)
