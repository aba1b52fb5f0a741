import gc
import os
import sys
from pathlib import Path

import pytest

from harness.loading.backends.config import dali_version
from harness.loading.media.pyav_versions import CAN_USE_HEADER
from tests.support.composing import cache_composed_groups
from tests.support.videos import write_video

os.environ.update(
    WANDB_MODE="disabled",
    WANDB_BASE_URL="http://127.0.0.1:9",  # in case some version ignores offline mode
    WANDB_ERROR_REPORTING="false",
    LITDATA_DISABLE_VERSION_CHECK="1",
    AWS_EC2_METADATA_DISABLED="true",
    GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0",
    OMP_NUM_THREADS="1",
)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each command would compile the package anew
# The other tests must give the same results on any machine, and CUDA reads this only once.
if "HARNESS_TEST_GPU" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

cache_composed_groups()


def pytest_collection_finish():
    gc.freeze()  # or every full collection, here and in forked workers, would scan the libraries


def pytest_runtest_setup(item):
    if item.get_closest_marker("browser") and "HARNESS_TEST_BROWSER" not in os.environ:
        pytest.skip("needs the Chromium that .ci/run installs")
    if item.get_closest_marker("slurm") and "HARNESS_TEST_SLURM" not in os.environ:
        pytest.skip("needs the private cluster that .ci/run starts")
    if item.get_closest_marker("libraries") and "HARNESS_TEST_LIBRARIES" not in os.environ:
        pytest.skip("needs the packages that `make test-libraries` installs")
    if item.get_closest_marker("mp4_header") and not CAN_USE_HEADER:
        pytest.skip("needs PyAV 17, which can index an MP4 from its header")
    if item.get_closest_marker("gpu") and "HARNESS_TEST_GPU" not in os.environ:
        pytest.skip("needs an NVIDIA GPU, and `make gpu-check` runs it")
    if item.get_closest_marker("dali") and not (sys.platform == "linux" and dali_version()):
        pytest.skip("needs DALI")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["HARNESS_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _unrelated_loaders():
    """Keep `open_loader` from comparing one test's classes with another's."""
    if api := sys.modules.get("harness.api"):
        api._class_lists.clear()


def _drives(folder, codec, extension, size=(128, 64)):
    """Four videos, one for each rotation, with 12 + 17 + 23 + 10 = 62 clips."""
    names = ["a", "b 街道", "deep/c", "deep/er/D"]
    for tag, (name, frames) in enumerate(zip(names, (50, 70, 95, 41), strict=True)):
        suffix = extension.upper() if tag == 3 else extension
        write_video(
            folder / f"{name}{suffix}", frames, tag=tag, codec=codec, rotation=90 * tag, size=size
        )
    for clutter in (".DS_Store", "._a.mov", "README"):
        (folder / clutter).write_text("not a video")
    return folder


@pytest.fixture(scope="session")
def h264(tmp_path_factory):
    return _drives(tmp_path_factory.mktemp("h264") / "数据 date=2024,#1", "libx264", ".mov")


@pytest.fixture(scope="session")
def vp9(tmp_path_factory):
    size = 192, 128  # NVDEC decodes no VP9 with a side under 128
    return _drives(tmp_path_factory.mktemp("vp9") / "with space", "libvpx-vp9", ".mp4", size)


@pytest.fixture
def real_samples():
    if "HARNESS_SAMPLES" not in os.environ:
        pytest.skip("HARNESS_SAMPLES names no folder of real files")
    return Path(os.environ["HARNESS_SAMPLES"])
