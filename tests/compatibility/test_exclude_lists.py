"""A stored exclude list still leaves out the same files, rows and lines."""

from pathlib import Path

import pytest

from harness import HarnessError, open_loader
from tests.compatibility.samples import read_with_paths_in

READING = "sampler=sequential", "backend.workers=0", "device=cpu"
IMAGES = "data=image_folder", "data.path=damaged/images", "data.size=16"
ROWS = "data=zoe_mix", "data.path=damaged/rows.jsonl", "data.max_length=160"
ROWS += ("data.tokenizer=bytes",)
LINES = "data=pinyin_stream", "data.path=damaged/corpus.jsonl"


def delivered(overrides, key):
    """Return the values that `describe` gives under this key for one epoch's samples."""
    with open_loader(*overrides, *READING) as loader:
        ids = [id_ for batch in loader for id_ in batch["sample_id"].tolist() if id_ >= 0]
        values = {loader.describe(id_)[key] for id_ in ids}
    return {Path(path).name for path in values} if key == "path" else values


@pytest.mark.parametrize(
    ("name", "overrides", "key", "kept"),
    [
        ("exclude-v1.txt", IMAGES, "path", {"good-1.png", "good-2.png"}),
        (
            "results-v1/scan/exclude.txt",
            IMAGES,
            "path",
            {"good-1.png", "good-2.png", "unwanted.png"},
        ),
        ("results-v1/scan-rows/exclude.txt", ROWS, "row", {0, 2, 3}),
        ("results-v1/scan-lines/exclude.txt", LINES, "line", {1, 3}),
    ],
    ids=["typed", "files", "rows", "lines"],
)
def test_a_stored_list_excludes_the_same_entries(data, tmp_path, name, overrides, key, kept):
    with pytest.raises(HarnessError):
        delivered(overrides, key)
    exclude_list = tmp_path / "exclude.txt"
    exclude_list.write_text(read_with_paths_in(data, name), "utf-8")
    assert delivered([*overrides, f"data.exclude={exclude_list}"], key) == kept
