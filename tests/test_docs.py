"""The manual's commands compose and run, its Python runs, and its links lead somewhere."""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from harness.config.compose import compose, register_launchers
from tests.support import workloads
from tests.support.command import Command, run
from tests.support.install import install
from tests.support.results import write_result
from tests.support.s3 import point_at, serving, upload

ROOT = Path(__file__).parents[1]
CONTRIBUTING = ROOT / "CONTRIBUTING.md"
PAGES = {path: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]}
TEXT = "\n".join(text for _, text in sorted(PAGES.items()))
COMMAND = re.compile(r"(?:harness|python|torchrun|srun) ")
BRIEFLY = ["measure.seconds=0.2", "measure.repeats=1", "tune.budget_s=20", "watch.steps=20"]
# What a command may ask for that the tests' machine lacks, with the exit status and the cause.
REFUSALS = {
    "launcher=slurm_gpu": (1, "Invalid generic resource"),
    "backend=dali_gpu": (2, "needs an NVIDIA GPU"),
    "task=workspace": (2, "saved on W&B's server"),
}


def shell_lines(text):
    """Return the lines of `sh` blocks and the table cells that are all code, in order."""
    parts = re.findall(r"(?s)```sh\n(.*?)```|\| `([^`\n]*)`(?= \|)", text)
    return [line for block, cell in parts for line in (block or cell).splitlines()]


def commands(page):
    return [line for line in shell_lines(PAGES[page]) if COMMAND.match(line)]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_no_command_is_written_where_it_would_not_be_run(page):
    """Such as inside a sentence, or behind a variable. Only a sample of output may quote one."""
    text = re.sub(r"(?s)```text\n.*?```", "", PAGES[page])
    written = re.findall(r"(?:^|[`\s])((?:harness|torchrun|srun)(?: --?[\w-]+| [\w.]+=).*)", text)
    run_here = "\n".join(commands(page))
    starts = [each.partition("`")[0] for each in written]
    assert [each for each in starts if "=" in each and each not in run_here] == []


@pytest.mark.parametrize("arguments", re.findall(r"-m harness ([^`\n]*=[^`\n]*)", TEXT))
def test_a_command_names_real_settings(arguments):
    register_launchers()
    words = shlex.split(arguments.partition(" -- ")[0], comments=True)
    overrides = [word.partition(",")[0] for word in words]
    overrides += ["data=custom", "data.target=a.py:b"] * (" -- " in arguments)
    assert compose([word for word in overrides if word != "--multirun"]).task.name


@pytest.mark.parametrize("code", re.findall(r"(?s)```python\n(.*?)```", TEXT), ids=lambda _: "")
def test_a_python_example_runs(code, h264):
    names = {}
    exec(code.replace("/videos", str(h264)), names)
    assert names["clips"].shape[1:] == (4, 224, 224, 3)
    assert names["state"]["version"] == 2


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    """What stands in for the manual's paths, and the environment of an installed copy."""
    folder = tmp_path_factory.mktemp("manual")
    workloads.videos(folder / "videos")
    workloads.pictures(folder / "images")
    workloads.text(folder / "corpus")
    (folder / "shards").mkdir()
    shutil.make_archive(folder / "shards/train-0000", "tar", folder / "images")
    with serving(folder) as server:
        point_at(server)
        real_paths = {f"=/{name}": f"={folder / name}" for name in ("videos", "images", "corpus")}
        real_paths[",/shards"] = f",{folder / 'shards'}"
        real_paths["=s3://bucket/images"] = f"={upload(server, folder / 'images')}"
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        yield real_paths, {"PYTHONPATH": str(install(folder)), "PATH": path}


def where_it_runs(page):
    """Only a page that needs the cluster waits for it, since its tests run one at a time."""
    needs_slurm = re.search("srun |launcher=", " ".join(commands(page)))
    mark = pytest.mark.slurm if needs_slurm else pytest.mark.slow
    return pytest.param(page, marks=mark, id=page.name)


@pytest.mark.parametrize("page", [where_it_runs(page) for page in sorted(PAGES) if commands(page)])
def test_a_pages_commands_run_in_order(page, places, tmp_path):
    """As written, but briefly. One that needs a GPU or W&B's server must say so, and fail."""
    paths, env = places
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    write_result(tmp_path / "outputs/earlier")
    for line in commands(page):
        for written, real in paths.items():
            line = line.replace(written, real)
        words = shlex.split(line, comments=True)
        at = words.index("--") if "--" in words else len(words)
        words[at:at] = BRIEFLY * ("harness" in words and "--version" not in words)
        command = Command(tmp_path, *words, launcher=(), env=env, default_folder=True).finish()
        assert "Traceback" not in command.output, (line, command.output)
        code, cause = expected_ending(line, command.output)
        assert command.code == code and re.search(cause, command.output), (line, command.output)


def expected_ending(line, output):
    """Return the exit status that a command must give, and a pattern that its output must hold."""
    for word, ending in REFUSALS.items():
        if word in line:
            return ending
    if "baseline=" in line:  # which of two equal runs is slower is chance
        (path,) = re.findall(r"(?m)^Result: (.*)", output)
        comparison = json.loads(Path(path).read_text())["details"]["baseline"]
        return (4 if comparison["slower"] else 0), "[Bb]aseline"
    return (3 if "# exits 3" in line else 0), ""


def test_links_lead_to_files_and_headings():
    def headings(page):
        titles = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    links = [
        (path.parent / (file or path.name), heading)
        for path, text in (
            PAGES | {path: path.read_text("utf-8") for path in ROOT.glob("*.md")}
        ).items()
        for file, heading in re.findall(r"\]\((?!https:)([\w./-]*)#?([\w-]*)\)", text)
    ]
    assert links
    assert [file for file, _ in links if not file.exists()] == []
    assert [(file, name) for file, name in links if name and name not in headings(file)] == []


@pytest.mark.slow
def test_the_tutorials_repairs_remove_its_faults(tmp_path):
    scripts = [ROOT / "examples/tutorial" / name for name in ("train.py", "train_fixed.py")]
    for diff in re.findall(r"(?s)```diff\n(.*?)\n```", PAGES[ROOT / "docs/tutorial.md"]):
        for line in diff.splitlines():
            assert line[1:] in scripts[line[0] == "+"].read_text().splitlines()
    found = []
    for script in scripts:
        audit = run(tmp_path, "task=watch", "--", sys.executable, script).result["audit"]
        found.append({finding["kind"] for finding in audit["findings"]})
    assert found == [{"split_overlap"}, set()]


def test_the_guides_to_the_code_name_real_files():
    text = PAGES[ROOT / "docs/architecture.md"] + CONTRIBUTING.read_text("utf-8")
    named = re.findall(r"`(\w+/[\w/]+\.py)`", text)
    files = [path.as_posix() for path in [*ROOT.glob("src/**/*.py"), *ROOT.glob("tests/**/*.py")]]
    assert named
    assert [name for name in named if not any(file.endswith(name) for file in files)] == []
