"""Damaged caches, data that changes, and settings that would exhaust the machine."""

import errno
import json
import os

import numpy as np
import pyarrow as pa
import pytest

from harness import HarnessError, open_loader
from harness.loading.data.pinyin_stream import index
from harness.system import resources
from tests.support.mixes import chat, mix_loader, write_lines


def test_a_cached_table_that_is_cut_anywhere_is_rebuilt(tmp_path):
    path = write_lines(tmp_path / "data/a.jsonl", [chat(str(n)) for n in range(3000)])
    options = f"cache_dir={tmp_path}/cache", "batch_size=1"
    mix_loader(path, *options).close()
    (entry,) = tmp_path.glob("cache/zoe_mix/rows-*.arrow")
    whole = entry.read_bytes()
    reader = pa.ipc.open_stream(file := pa.BufferReader(whole))
    reader.read_next_batch()
    first, rest = whole[: file.tell()], whole[file.tell() :]
    for damaged in (b"", first, first + rest[:99], whole[:-8], first + bytes(64) + rest[64:]):
        entry.write_bytes(damaged)
        with mix_loader(path, *options) as loader:
            assert len(loader) == 3000
        entry = max(tmp_path.glob("cache/zoe_mix/rows-*.arrow"))  # the one made in its place


def corpus(folder, *overrides):
    return open_loader("data=pinyin_stream", f"data.path={folder}", "backend.workers=0", *overrides)


def test_a_text_file_that_shrinks_during_a_run_is_an_error(tmp_path):
    (path := tmp_path / "a.txt").write_text("今天天气很好\n" * 2000, "utf-8")
    with corpus(tmp_path, "data.on_error=skip") as loader:
        os.truncate(path, 19 * 1000)
        with pytest.raises(HarnessError, match=r"a\.txt has become shorter"):
            list(loader)


def test_only_a_bad_text_file_is_looked_at_again(tmp_path, monkeypatch):
    for number in range(5):
        (tmp_path / f"{number}.txt").write_text("今天天气很好\n", "utf-8")
    (tmp_path / "bad.parquet").write_text("no table")
    corpus(tmp_path, "data.on_error=skip").close()
    probed, probe = [], index._probe
    monkeypatch.setattr(index, "_probe", lambda f, *a: probed.append(f.name) or probe(f, *a))
    corpus(tmp_path, "data.on_error=skip").close()
    assert probed == ["bad.parquet"]


def test_what_would_not_fit_in_memory_is_refused_by_its_key(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "free_memory", lambda: 4 * 10**9)
    path = write_lines(tmp_path / "a.jsonl", [chat("a")])
    (tmp_path / "m.yaml").write_text("dataset: {s: {ratio: 1000000000, data_paths: [a.jsonl]}}")
    with pytest.raises(HarnessError, match=r"needs about 32\.0 GB .* Lower each ratio"):
        mix_loader(tmp_path / "m.yaml")
    with mix_loader(path, "data.causal_mask=true", "data.max_length=100000") as loader:
        with pytest.raises(HarnessError, match=r"data\.causal_mask.* 10\.0 GB"):
            next(iter(loader))


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": 1000, "job/memory.current": 700}),
        (
            "4:memory:/job",
            {"memory/job/memory.limit_in_bytes": 1000, "memory/job/memory.usage_in_bytes": 700},
        ),
    ],
)
def test_free_memory_keeps_within_a_cgroup(tmp_path, membership, files):
    (tmp_path / "cgroup").write_text(membership)
    for name, value in files.items():
        (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{value}\n")
        file.with_name("memory.stat").write_text("inactive_file 200\ntotal_inactive_file 200\n")
    assert resources.free_memory(tmp_path, tmp_path / "cgroup") == 500


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(HarnessError, match=f"{tmp_path}/cache/zoe_mix: No space left"):
        mix_loader(write_lines(tmp_path / "d/a", [chat("a")]), f"cache_dir={tmp_path}/cache")


def test_motions_of_any_one_width(tmp_path):
    np.save(tmp_path / "e.npy", np.ones((3, 4096), np.float32))
    np.save(tmp_path / "mean.npy", np.full(263, 2))
    for number, width in enumerate((263, 276, 263)):
        np.save(tmp_path / f"{number}.npy", np.ones((50, width)))
    records = [{"motion_path": f"{n}.npy", "prompt_emb_path": "e.npy"} for n in range(3)]
    (tmp_path / "a.json").write_text(json.dumps(records))
    options = f"data.mean_path={tmp_path}/mean.npy", "data.on_error=skip", "batch_size=2"
    with open_loader("data=motion", f"data.path={tmp_path}/a.json", *options) as loader:
        (batch,) = loader
    assert batch["motion"].shape == batch["ref_motion"].shape == (2, 50, 263)
    assert (batch["motion"] == -1).all()
    assert "where [n, 263] is needed" in loader.skipped[f"{tmp_path}/a.json row 1"]
