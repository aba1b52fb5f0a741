"""Check that the harness installs and runs in other people's environments.

`python tools/compat.py resolve` only asks whether the dependencies resolve, and installs nothing.
`python tools/compat.py run [NAME...]` builds each environment in a temporary folder, installs the
last commit from a wheel and from a git URL, and runs the main job. HARNESS_SAMPLES may name a
folder whose `video/` holds real footage; without it the job runs on generated videos.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
PYTHONS = ("3.10", "3.11", "3.12", "3.13")
ENVIRONMENTS = {"lowest": "3.10", "newest": "3.13", "transformers": "3.12"}
TRAINING_STACK = ("transformers>=5", "accelerate", "torchvision")
SHOWN = ("torch", "numpy", "av", "tokenizers", "datasets", "pyarrow", "wandb", "transformers")
UV = (sys.executable, "-m", "uv", "--quiet", "--no-python-downloads")
DEPENDENCIES = (ROOT / "pyproject.toml", "--extra", "dali")
BRIEFLY = ("measure.seconds=1", "measure.repeats=1", "batch_size=8", "wandb.mode=offline")


def call(*command, **options):
    """Return a command's output, or exit with it if the command fails."""
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(f"This failed: {' '.join(words)}\n{done.stdout}{done.stderr}")
    return done.stdout


def resolve():
    # Hydra's parser is pure Python, and is published only as source.
    wheels_only = "--only-binary", ":all:", "--no-binary", "antlr4-python3-runtime"
    cases = {
        "alone": ((), ()),
        "at the lowest bounds": (("--resolution", "lowest-direct"), ()),
        "beside transformers": ((), TRAINING_STACK),
        "with constraints.txt": (("--extra", "dev", "-c", ROOT / "constraints.txt"), ()),
    }

    def check(python, case):
        options, others = cases[case]
        compile_ = *UV, "pip", "compile", "--python-version", python, *wheels_only
        call(*compile_, *DEPENDENCIES, "-", *options, input="\n".join(others))
        return f"Python {python}: the dependencies resolve {case}."

    with ThreadPoolExecutor(len(cases)) as pool:  # most of the time is spent on the network
        checks = [pool.submit(check, python, case) for python in PYTHONS for case in cases]
        for done in checks:
            print(done.result())


def run(names):
    if unknown := set(names) - set(ENVIRONMENTS):
        sys.exit(f"There is no environment {unknown.pop()}. Choose from {', '.join(ENVIRONMENTS)}.")
    if shutil.which("pyenv"):  # uv would see only the active one of its Pythons
        folders = Path(call("pyenv", "root").strip()).glob("versions/*/bin")
        os.environ["PATH"] = os.pathsep.join([os.environ["PATH"], *map(str, folders)])
    for name in names or ENVIRONMENTS:
        with tempfile.TemporaryDirectory(prefix=f"harness-{name}-") as folder:
            check_environment(name, Path(folder))


def check_environment(name, folder):
    print(f"{name}: building an environment with Python {ENVIRONMENTS[name]}.")
    python = folder / "venv/bin/python"
    call(*UV, "venv", "--seed", "--no-project", "--python", ENVIRONMENTS[name], folder / "venv")
    if name == "transformers":  # with pip, as most of its users would
        install = python, "-m", "pip", "install", "--no-compile"
        call(*install, *TRAINING_STACK)
    else:
        install = *UV, "pip", "install", "--python", python
        resolution = "lowest-direct" if name == "lowest" else "highest"
        call(*install, "--resolution", resolution, "-r", *DEPENDENCIES)

    call("git", "clone", ROOT, folder / "clone")
    call(*UV, "build", "--wheel", "--out-dir", folder / "dist", folder / "clone")
    (wheel,) = folder.glob("dist/*.whl")
    sources = {"wheel": wheel.as_uri(), "git URL": f"git+{(folder / 'clone').as_uri()}"}
    for source, url in sources.items():
        call(*UV, "pip", "uninstall", "--python", python, "loader-harness")
        before = installed_versions(python)
        call(*install, f"loader-harness @ {url}")
        if changed := changes_since(before, python):
            sys.exit(f"{name}: installing the harness changed {changed}.")
        print(f"{name}: installing from the {source} changed none of {len(before)} packages.")
        call(*install, f"loader-harness[dali] @ {url}")
        if changed := changes_since(before, python):  # DALI caps a few, and we can't lift that
            print(f"{name}: DALI's own requirements then changed {changed}.")
        run_main_jobs(folder)
    after = installed_versions(python)
    print(f"{name}: passed with", ", ".join(f"{p} {after[p]}" for p in SHOWN if p in after))


def changes_since(before, python):
    after = installed_versions(python)
    return ", ".join(
        f"{package} ({version} to {after.get(package)})"
        for package, version in before.items()
        if after.get(package) != version
    )


def installed_versions(python):
    listed = json.loads(call(*UV[:3], "pip", "list", "--format", "json", "--python", python))
    return {package["name"]: package["version"] for package in listed}


def run_main_jobs(folder):
    samples = os.environ.get("HARNESS_SAMPLES")
    footage = [f"data.path={Path(samples, 'video').absolute()}"] if samples else []
    script = ROOT / "examples/train_script.py", "--epochs=1"
    jobs = {
        "torch_loader": [*footage, "backend=torch_loader"],
        "dali_cpu": [*footage, "backend=dali_cpu"],
        "data=custom": ["data=custom", f"data.target={ROOT}/examples/pytorch_loader.py:loader"],
        "task=watch": ["task=watch", "--", folder / "venv/bin/python", *script],
    }
    # Keep W&B's files, and our cache, inside the temporary folder.
    names = "HARNESS_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"
    env = os.environ | {name: str(folder / name.lower()) for name in names}
    env["WANDB_BASE_URL"] = "http://127.0.0.1:9"  # in case some version ignores offline mode
    for job, overrides in jobs.items():
        command = folder / "venv/bin/harness", *BRIEFLY, "hydra.run.dir=out", *overrides
        call(*command, cwd=folder, env=env)
        result = json.loads((folder / "out/result.json").read_text("utf-8"))
        rate, verdict = result["metrics"]["samples_per_s"]["mean"], result["audit"]["verdict"]
        if verdict not in ("pass", "partial") or "id" not in result["details"].get("wandb", {}):
            sys.exit(f"{job}: the audit says {verdict}, with the warnings {result['warnings']}.")
        print(f"  {job}: {rate:,.0f} samples/s, audit {verdict}, logged to W&B offline.")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["resolve"]:
            resolve()
        case ["run", *names]:
            run(names)
        case _:
            sys.exit(__doc__)
