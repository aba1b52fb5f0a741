"""`task=scan`, and the list that it writes for `data.exclude`."""

import numpy as np
import pytest

from harness import open_loader
from harness.config.compose import compose
from harness.storage.exclusions import read_exclusions, write_exclusions
from harness.system.progress import Progress
from tests.support import workloads
from tests.support.command import run
from tests.support.images import write_files
from tests.support.loading import real_ids
from tests.support.mixes import chat, write_lines
from tests.support.videos import write_video


def test_a_scan_lists_what_a_job_must_exclude(tmp_path):
    data = tmp_path / "数据"
    workloads.videos(data)
    write_files(data, {"# no video.mp4": b"text"})
    write_video(data / "damaged.mp4", 60, tag=3)
    whole = bytearray((data / "damaged.mp4").read_bytes())
    frames, header = whole.index(b"mdat"), whole.index(b"moov")
    start, end = frames + (header - frames) * 3 // 4, header - 8
    whole[start:end] = bytes(end - start)  # only decoding can find this
    (data / "damaged.mp4").write_bytes(whole)

    command = run(tmp_path, "task=scan", f"data.path={data}", "data.size=32")
    details = command.result["details"]
    assert set(details["bad_files"]) == {str(data / "# no video.mp4"), str(data / "damaged.mp4")}
    assert details["scan"]["remarks"]["rotation"]["examples"] == [str(data / "a 街.mov")]
    assert details["scan"]["remarks"]["codec_dali_cpu"]["count"] == 2
    assert f"data.exclude={details['scan']['exclude']}" in command.output
    with open_loader(
        f"data.path={data}", "data.size=32", f"data.exclude={details['scan']['exclude']}"
    ) as loader:
        assert (len(real_ids(loader)), loader.skipped) == (22, {})


# Each of these spoils a workload's data, and returns the good samples and the kinds of remark.


def spoil_mix(folder):
    write_lines(
        folder / "rows/a.jsonl",
        [chat("a", "b", id=1), chat("<image>", "b", image="absent.jpg", id="x"), {}],
    )
    (folder / "mix.yaml").write_text("dataset: {a: {data_paths: [rows/a.jsonl]}}")
    return 1, {"clashing_columns"}


def spoil_motions(folder):
    np.save(folder / "3.npy", np.zeros(3))
    return 8, set()


def spoil_pictures(folder):
    write_files(folder, {"dog/ bad\n.jpg": b"text"})
    return 21, set()


@pytest.mark.parametrize(
    ("write", "spoil"),
    [
        (workloads.mix, spoil_mix),
        (workloads.motions, spoil_motions),
        (workloads.pictures, spoil_pictures),
    ],
)
def test_what_the_index_calls_bad_can_be_excluded(tmp_path, write, spoil):
    file, *options = write(tmp_path / "data")
    samples, kinds = spoil(tmp_path / "data")
    options = [
        f"data.path={tmp_path / 'data' / file}",
        "backend.workers=0",
        *options,
        "batch_size=4",
    ]
    workload = compose([*options, "data.on_error=skip"]).index_workload(
        Progress(), True, scanning=True
    )
    assert {kind for kind, remark in workload.remarks().items() if remark.places} == kinds
    write_exclusions(tmp_path / "bad.txt", workload.skipped | workload.suspects(), ())
    with open_loader(*options, f"data.exclude={tmp_path / 'bad.txt'}") as loader:
        assert sum(int((batch["sample_id"] >= 0).sum()) for batch in loader) == samples


def test_lines_and_files_of_a_corpus_can_be_excluded(tmp_path):
    write_files(tmp_path / "data", {"a.jsonl": '{"text": "中"}\n{'.encode(), "b.parquet": b""})
    (tmp_path / "bad.txt").write_text(
        f"# note\r\n\r\n b.parquet \r\n{tmp_path}/data/a.jsonl line 2", "utf-16"
    )
    assert len(read_exclusions(tmp_path / "bad.txt").entries) == 2
    with open_loader(
        "data=pinyin_stream",
        f"data.path={tmp_path / 'data'}",
        f"data.exclude={tmp_path / 'bad.txt'}",
    ) as loader:
        assert len(real_ids(loader)) == 2
