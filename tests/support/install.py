"""The project, installed outside its checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def install(folder, source="wheel"):
    """From a wheel or a git URL, without its dependencies. Gives the folder to import it from."""

    def call(*command):
        subprocess.run(list(map(str, command)), cwd=project, check=True, capture_output=True)

    project, site = folder / "project", folder / "site"
    for part in ("src", "conf", "launchers"):
        shutil.copytree(ROOT / part, project / part)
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
    return site
