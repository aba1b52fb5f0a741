"""Nothing from the data or from a script's arguments reaches W&B or the page."""

import json
import sys
from pathlib import Path

import pytest

from harness.report.comparison import compare
from harness.report.job_page import render_job_page
from harness.report.page import write_page
from harness.report.shareable import own_words, shareable, shareable_comparison
from harness.results.reading import read_result, read_results
from harness.results.result import RankWaits, Result
from harness.verdicts.findings import make_finding
from tests.support.command import Command
from tests.support.results import SAMPLE, with_causes, write_job, write_mixed, write_result

MARK = "zq7marked"
STORED = sorted((Path(__file__).parents[1] / "formats").rglob("result*.json"))


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("python t.py --lr 3e-4 --n=64", "python t.py --lr 3e-4 --n=64"),
        ("python t.py --key S --url=S", "python t.py --key * --url=*"),
        ("python t.py --pin 123456 -pS lr=S S.py -- --S", "python t.py --pin * * * * -- *"),
        ("env A=S /v/python3.11 -X S -u t --a S", "env * /v/python3.11 * * * t --a *"),
        ("python -m pkg.train S", "python -m pkg.train *"),
        ("python -c S S.py", "python * * *"),
        ("python -uc S S", "python * * *"),
        ("python 't!.py' S", "python * *"),
        ("sh -c 'python t.py --key S'", "sh * *"),
        ("./t.sh S.py '--S S'", "./t.sh * *"),
        ("tool S --config S.py", "tool * --config *"),
        ("srun -c 4 torchrun --standalone t.py S", "srun * 4 torchrun --standalone t.py *"),
        ("python -m torch.distributed.run --a b S", "python -m torch.distributed.run --a * *"),
        ("python 'unclosed S", "*"),
    ],
)
def test_a_command_keeps_its_code_long_options_and_small_numbers(command, expected):
    result = Result(config={"data": {"command": command}}, error=f"{command} exited with status 1")
    shared = shareable(result)
    text = shared.config["data"]["command"]
    assert text.replace("<hidden>", "*").replace("'", "") == expected
    assert shared.error == f"{text} exited with status 1"


def test_only_our_own_keys_keep_their_text():
    url = f"https://{MARK}@host/a.tar?sig={MARK}"
    args = {"root": MARK, "size": 224, "fast": True, "names": {MARK: 1}, "pin": 123456}
    overrides = [
        f"data.path='{url}'",
        f"+data.args.root='a b={MARK}'",
        f"data={{args:{{a:{MARK}}}}}",
        f"hydra.launcher.setup=[{MARK}]",
        "+data.args.size=224",
        "backend=dali_cpu",
    ]
    config = {"data": {"path": url, "target": "a.py:b", "args": args}, "path": MARK, "seed": 123456}
    result = Result(config=config, overrides=overrides)
    result.details.sweep = {"name": "a/b", "label": f"{overrides[1]} backend=dali_cpu"}
    shared = shareable(result)
    assert MARK not in shared.model_dump_json()
    assert shared.config["data"] == {
        "path": "https://<hidden>@host/a.tar?<hidden>",
        "target": "a.py:b",
        "args": dict.fromkeys(args, "<hidden>") | {"size": 224, "fast": True},
    }
    assert (shared.config["seed"], shared.overrides[-2:]) == (123456, overrides[-2:])
    assert shared.details.sweep.label == "+data.args.root=<hidden> backend=dali_cpu"


def test_a_field_that_is_not_listed_is_not_shared(tmp_path):
    places = ("", "env__", "metrics__", "audit__", "details__", "details__cache__")
    result = read_result(write_result(tmp_path, **{f"{place}new": MARK for place in places}))
    assert result.model_dump_json().count(MARK) == len(places)
    assert MARK not in shareable(result).model_dump_json()


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("batch_size=0 is out of range: use a number from 1 up.", None),
        ("The command exited with status 3.", None),
        ("Jane Roe, born 1970, has diabetes", "…"),
        ("KeyError: 4711", "KeyError: …"),
        ("Your code raised ValueError.\nTraceback: row 12", "Your code raised ValueError: …"),
        ("'label' is not a choice: use one of 1, 2.", "'…' is not a choice: use one of 1, 2."),
        (
            "No result.json can be read under /data/train/1.png.",
            "No result.json can be read under ….",
        ),
        ("No result.json can be read under 123456789.", "No result.json can be read under …."),
    ],
)
def test_a_message_keeps_only_our_own_wording(message, expected):
    assert own_words(message) == (expected or message)


def test_a_finding_keeps_its_meaning_and_loses_its_samples():
    what, fix = "2 deliveries repeated a sample", "Your files may have come from the page cache."
    result = Result()
    for examples in (["id 7", "id 12"], ["index 7"]):
        result.audit.findings.append(make_finding("a", what, fix, fails=True, examples=examples))
    by_id, by_index = shareable(result).audit.findings
    assert by_id.message == f"{what}, such as …. {fix} (See the local result.json.)"
    assert (by_id.examples, by_index) == ([], result.audit.findings[1])


def test_the_page_holds_no_text_of_the_data(tmp_path):
    remark = {"what": f"rows have the role {MARK}", "count": 3, "examples": [MARK]}
    details = {
        "trained_tokens": {"a.jsonl": {"example": MARK}},
        "bad_files": {f"/data/{MARK}/1.png": f"can't be read: {MARK}"},
        "skipped_files": {"a.jsonl row 1": MARK},
        "scan": {"decoded": True, "bad": 1, "exclude": "x.txt", "remarks": {MARK: remark}},
        "sources": {MARK: {"asked": 1, "delivered": 1}},
        "batch_shapes": {MARK: "uint8[4]"},
        "counted_by": f"the length of `{MARK}`",
        "traceback": MARK,
        "stacks": MARK,
    }
    changes = {f"details__{key}": value for key, value in details.items()}
    path = write_result(tmp_path, warnings=[f"Odd: {MARK}"], **changes)
    problem = f"{tmp_path}/b/result.json is damaged: details.bad_files.{MARK}"
    write_page(compare({path: read_result(path)}, [problem]), tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert MARK not in render_job_page(read_result(path), tmp_path)
    assert MARK not in page + shareable(read_result(path)).model_dump_json()
    assert f"{tmp_path}/b/result.json" in page


def test_causes_lines_and_transforms_are_shared_without_source_text_or_folders(tmp_path):
    changes = with_causes(folder=f"/home/{MARK}", code=f"key = '{MARK}'")
    changes["details__transforms"][2]["size_out"] = f"{MARK}: uint8[9]"
    changes["details__causes"][2] |= {"message": f"Unblur {MARK}", "code": f"open('{MARK}')"}
    call = {"depth": 0, "function": "load", "file": "pictures.py", "line": 31, "ms": 60}
    changes["details__call_tree"] = [call | {"file": f"/home/{MARK}/pictures.py", "code": MARK}]
    result = read_result(write_result(tmp_path, **changes))
    waits = {"first_rank": 0, "last_rank": 1, "shares": [0.5]}
    result.trials[0].timeline.rank_waits = [RankWaits(**waits, new=MARK)]
    result.details.watch = read_result(SAMPLE.with_name("watch-v1") / "result.json").details.watch
    for key in ("lines", "transforms", "causes"):
        setattr(result.details.watch.loaders[0], key, getattr(result.details, key))
    shared = shareable(result)
    assert MARK not in shared.model_dump_json()
    assert MARK not in render_job_page(result, tmp_path)
    assert shared.details.call_tree[0].model_dump() == call
    assert shared.trials[0].timeline.rank_waits[0].model_dump() == waits
    best = result.details.causes[0]
    for loader in (shared.details, shared.details.watch.loaders[0]):
        line = {"file": "pictures.py", "line": 31, "ms": 60, "function": "__getitem__"}
        assert loader.lines[0].model_dump() == line
        assert loader.transforms[:2] == result.details.transforms[:2]
        assert loader.causes[0].message == best.message.replace(f"/home/{MARK}/", "")
        assert (loader.causes[0].place, loader.causes[0].code) == ("pictures.py:31", best.code)
        assert loader.causes[2].code is None


@pytest.mark.parametrize(
    "code",
    [
        "--multirun data.layout=source,jpeg,raw",
        "cv2.imread(path, cv2.IMREAD_REDUCED_COLOR_4)",
        'image.draft("RGB", (448, 448))',
    ],
)
def test_code_that_was_put_together_from_our_words_is_shared(code):
    result = Result()
    cause = {"cause": "large_images", "message": "", "gain": None, "cure": "", "code": code}
    result.details.causes = [cause]
    assert shareable(result).details.causes[0].code == code


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.parent.name)
def test_a_stored_result_keeps_its_figures(path):
    result = read_result(path)
    shared = shareable(result)
    assert (shared.metrics, shared.env) == (result.metrics, result.env)
    assert [trial.ranks for trial in shared.trials] == [trial.ranks for trial in result.trials]
    assert shared.audit.verdict == result.audit.verdict


def test_hidden_values_change_no_ranking(tmp_path):
    write_mixed(tmp_path)
    for name, rate in {"a": 10, "b": 20}.items():  # other work, told apart only by what is hidden
        data = {"name": "custom", "target": "a.py:b", "args": {"root": MARK + name}}
        write_job(tmp_path / name / "0", [rate], config__data=data)
    whole = compare(read_results([tmp_path])[0])
    before, after = (
        [[(run.name, run.verdict, run.ratio) for run in group.runs] for group in each.groups]
        for each in (whole, shareable_comparison(whole))
    )
    assert before == after


SCRIPT = f"""
import sys, torch

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return {{"id": f"{MARK} {{index // 2}}", "x": torch.tensor(index)}}

def rows(fails):
    print("{MARK}", fails)
    if fails.endswith("!"):
        raise ValueError(f"bad row {{fails}}")
    return torch.utils.data.DataLoader(Rows(), batch_size=4)

if __name__ == "__main__":
    for batch in rows(sys.argv[-1]):
        pass
"""
ARGUMENTS = "--db-pass", MARK, f"--url=https://host/?sig={MARK}", f"-p{MARK}", f"name={MARK}"
TRAIN = "--", sys.executable, "train.py", *ARGUMENTS
CHAT = "data=zoe_mix", "data.path=chat.jsonl"
OWN = "data=custom", "data.target=train.py:rows"
SHORT = "measure.repeats=1", "measure.epochs=1"


@pytest.mark.slow
def test_no_task_sends_marked_text_to_wandb_or_the_page(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    turns = [{"role": "user", "content": MARK}, {"role": "assistant", "content": MARK}]
    rows = [{"id": MARK, "messages": turns}, {"messages": [{"role": MARK, "content": MARK}]}]
    rows.append({"messages": [turns[0] | {"content": "<image>"}, turns[1]], "images": [MARK]})
    (tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, rows)))
    # W&B's client would upload these by itself.
    (tmp_path / "config-defaults.yaml").write_text(f"key:\n  value: {MARK}\n")
    env = {"WANDB_MODE": "offline", "WANDB_NOTES": MARK, "WANDB_CACHE_DIR": str(tmp_path / "cache")}
    commands = {
        "scan": ("task=scan", "scan.decode=false", *CHAT),
        "bench": CHAT,  # fails on the bad rows
        "preview": ("task=preview", "data.on_error=skip", *CHAT),
        "audit": ("task=audit", *OWN, f"+data.args.fails={MARK}", "data.id_key=id"),
        "watch": ("task=watch", *TRAIN),
        "tune": ("task=tune", *TRAIN, f"{MARK}!"),
        "sweep": ("--multirun", *OWN, *SHORT, f"+data.args.fails='{MARK}','{MARK}!'"),
        "report": ("task=report", "report.runs=runs"),
    }
    for name, words in commands.items():
        place = (f"hydra.{kind}.dir=runs/{name}" for kind in ("run", "sweep"))
        at = words.index("--") if "--" in words else len(words)
        words = *words[:at], *place, *words[at:]
        Command(tmp_path, *words, env=env, default_folder=True).finish()

    runs = tmp_path / "runs"
    for folder in ("scan", "bench", "audit", "watch", "tune", "sweep/0", "sweep/1"):
        assert MARK in (runs / folder / "result.json").read_text("utf-8"), folder
        assert any((runs / folder).glob("wandb/offline-run-*/*.wandb")), folder
    assert any(runs.glob("sweep/wandb/offline-run-*/files/media/table/ranking*"))
    pages = [runs / name / "report.html" for name in ("scan", "audit", "watch", "report")]
    assert all(map(Path.is_file, pages))
    shared = [
        *runs.rglob("*.html"),
        *(path for path in runs.glob("**/wandb/**/*") if path.is_file()),
    ]
    assert [path for path in shared if MARK.encode() in path.read_bytes()] == []
    uploads = [path.read_bytes() for path in shared if "staging" in path.parts]
    assert sum(b'"schema"' in upload for upload in uploads) == 7  # the copies of result.json
    for words in ("Your code raised ValueError", "--db-pass", "repeated a sample"):
        assert words in pages[-1].read_text("utf-8")
