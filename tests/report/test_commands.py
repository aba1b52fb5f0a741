"""The commands that a summary prints for a script reach the harness as they were typed."""

import json
import shlex
import subprocess
import sys

import pytest

from harness.cli.job import save_and_show
from harness.config.secrets import command_to_show
from harness.report.summary import summary_rows
from harness.results.reading import read_result
from harness.system import script
from tests.compatibility.samples import FORMATS

COMMANDS = [
    ["python", "train.py"],
    ["sh", "-c", """python train.py --name "it's $HOME" --sep '\t'\necho done"""],
    ["torchrun", "--nproc-per-node", "2", "train.py"],
    ["accelerate", "launch", "train.py", "--", "é", ""],
    ["srun", "-n2", "python", "train.py"],
]


def watched(command):
    result = read_result(FORMATS / "watch-v1/result.json")
    result.details.bottleneck, result.metrics.utilization = "transform", 0.5
    result.config["data"]["command"], result.env["world_size"] = command, 2
    return result


def tuned(command):
    result = read_result(FORMATS / "results-v1/tune/result.json")
    result.details.tune.reason = "faster"
    result.config["data"]["command"], result.env["world_size"] = command, 2
    return result


def printed_words(result):
    """Return the words that a shell makes of the summary's command."""
    (line,) = [text for _, text in summary_rows(result) if "harness task=" in text]
    echo = shlex.join([sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"])
    line = line.removeprefix("To train with it, unedited: ")
    return json.loads(subprocess.check_output(f"{echo} {line}", shell=True))


@pytest.mark.parametrize("result_of", [watched, tuned])
@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_the_command_follows_as_typed_with_no_launcher_of_ours(result_of, command):
    words = printed_words(result_of(shlex.join(command)))
    ours = words[: words.index("--")]
    assert words[len(ours) + 1 :] == command
    assert ours[0] != "torchrun" and not any(word.startswith("ranks=") for word in ours)


@pytest.mark.parametrize(
    ("number", "is_evaluation", "picks"),
    [(0, False, []), (0, True, ["data.pick=0"]), (1, False, ["data.pick=1"])],
)
def test_a_watch_picks_its_loader_unless_it_is_the_default(number, is_evaluation, picks):
    result = watched("python train.py")
    watch = result.details.watch
    changes = {"number": number, "is_evaluation": is_evaluation}
    watch.main, watch.loaders = number, [watch.loaders[0].model_copy(update=changes)]
    assert [word for word in printed_words(result) if "pick" in word] == picks


@pytest.mark.parametrize("result_of", [watched, tuned])
@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_sees_the_secrets(tmp_path, monkeypatch, capsys, result_of, is_terminal):
    monkeypatch.setenv(script.VARIABLE, "")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    script.set_command(["python", "train.py", "--hf-token", "hunter2hunter2"])
    saved = save_and_show(result_of(command_to_show()), tmp_path)
    assert capsys.readouterr().out.count("--hf-token hunter2hunter2") == is_terminal
    assert "hunter2" not in (tmp_path / "result.json").read_text("utf-8") + saved.model_dump_json()
