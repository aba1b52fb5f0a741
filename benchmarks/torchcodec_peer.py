"""Running torchcodec in an environment of its own, since it is tied to one version of torch."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.rig import DATA, alternate
from harness.system.resources import usable_cores

_ENVIRONMENT = DATA / "torchcodec-env"
_PYTHON = _ENVIRONMENT / "bin" / "python"
_SECONDS = 8


def install():
    """Make the environment, unless it is there. torchcodec also needs FFmpeg's shared libraries."""
    check = [_PYTHON, "-c", "import torchcodec"]
    if _PYTHON.exists() and not subprocess.run(check, capture_output=True).returncode:
        return
    subprocess.run([sys.executable, "-m", "venv", _ENVIRONMENT], check=True)
    packages = "torch", "torchcodec==1.0.0", "numpy"
    subprocess.run([_PYTHON, "-m", "pip", "install", "--quiet", *packages], check=True)
    if subprocess.run(check).returncode:
        sys.exit("torchcodec can't be loaded. Install FFmpeg, as with `apt-get install ffmpeg`.")


def _run(*arguments):
    command = [_PYTHON, Path(__file__).with_name("torchcodec_loader.py"), *map(str, arguments)]
    env = os.environ | {"WORKERS": str(usable_cores())}
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, env=env).stdout


def rate(folder, resizer, kind):
    return float(_run(folder, resizer, kind, _SECONDS))


def fastest(folder, kind):
    """Try torchcodec's ways to resize, and return the faster as a contender."""
    install()
    ways = {
        f"torchcodec, resizing in {by}": (rate, folder, by, kind) for by in ("torch", "decoder")
    }
    rates = alternate(ways, "clips/s", rounds=1)
    return ways[max(ways, key=rates.figures.get)]


def first_clip(folder, resizer):
    """Return the centre crop of the first file's first clip."""
    with tempfile.TemporaryDirectory() as scratch:
        _run(folder, resizer, "random", 0, f"{scratch}/clip.npy")
        return np.load(f"{scratch}/clip.npy")
