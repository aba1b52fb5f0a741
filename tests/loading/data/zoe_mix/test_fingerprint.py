"""Which changes to a mix a loader state survives."""

import json
import shutil

import pytest

from harness import HarnessError
from tests.support.mixes import chat, mix_loader, write_image, write_lines
from tests.support.videos import write_video

ROWS = [chat("q", "a"), chat("q", "b"), chat("<image>", "c", image="a.png")]
TOKENIZER = {"version": "1.0", "model": {"type": "WordLevel", "unk_token": "?"}}


def write_tokenizer(folder, tokens, **style):
    model = TOKENIZER["model"] | {"vocab": {token: id_ for id_, token in enumerate(tokens)}}
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER | {"model": model}, **style))


def packed(folder):
    return mix_loader(folder / "a.jsonl", f"data.tokenizer={folder}", "data.pack=across")


@pytest.fixture
def folder(tmp_path):
    folder = write_lines(tmp_path / "data/a.jsonl", ROWS).parent
    write_image(folder / "a.png")
    write_tokenizer(folder, "?a")
    return folder


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: write_lines(folder / "a.jsonl", [ROWS[1], ROWS[0], ROWS[2]]),
        lambda folder: write_lines(folder / "a.jsonl", [chat("q", "z"), *ROWS[1:]]),
        lambda folder: write_tokenizer(folder, "?b"),
        lambda folder: write_image(folder / "a.png", 8, 8),
    ],
    ids=["reordered", "edited", "tokenizer", "image size"],
)
def test_a_state_of_other_content_is_refused(folder, change):
    with packed(folder) as loader:
        state = loader.state_dict()
    change(copy := shutil.copytree(folder, folder.with_name("copy")))
    with packed(copy) as loader, pytest.raises(HarnessError, match="another data"):
        loader.load_state_dict(state)


def test_a_state_fits_a_copy_of_the_same_content_that_is_saved_differently(folder, tmp_path):
    with packed(folder) as loader:
        loader.set_epoch(3)
        state = loader.state_dict()
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "a.jsonl").write_text(json.dumps([row | {"id": 1} for row in ROWS], indent=1))
    write_tokenizer(copy, "?a", indent=2, sort_keys=True)
    with packed(copy) as loader:
        loader.load_state_dict(state)
        assert loader.state_dict() == state


@pytest.mark.parametrize("pack", ["none", "across"])
@pytest.mark.parametrize(
    "row", [chat("<video>", video="v.mkv"), {"instruction": "i", "question": "q", "answer": "a"}]
)
def test_a_state_of_version_1_is_refused_only_if_its_plan_used_other_lengths(tmp_path, row, pack):
    write_video(tmp_path / "v.mkv", 40, times=[*range(20), *range(150, 170)])
    with mix_loader(write_lines(tmp_path / "a", [row]), f"data.pack={pack}") as loader:
        assert bool(loader.workload.v1_fingerprints()) == (pack == "none")
