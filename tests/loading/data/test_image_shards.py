"""Images in shards: their labels, their order, and when they count as a folder's work."""

import json
import shutil
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harness.loading.data.image_folder.index import runs_in_shards
from harness.loading.plan import Catalog, Sharding
from harness.loading.samplers.chunked import Chunked
from harness.loading.samplers.config import ChunkedConfig
from harness.system.errors import InputError
from tests.support.images import encoded, images, photos, picture, write_files
from tests.support.loading import CPU_BACKENDS, ids_of
from tests.support.packing import labelled_samples, pack, write_tar

FILES = dict(sorted(photos(12).items()))
JPEG = encoded(picture(0))


def opened(path, *overrides):
    return images(path, "backend.workers=0", *overrides)


def labels_of(path, *overrides):
    with opened(path, *overrides) as loader:
        return loader.workload.catalog.labels.tolist(), list(loader.classes)


def with_json(path, values):
    members = []
    for number, value in enumerate(values):
        members += [(f"{number}.jpg", JPEG), (f"{number}.json", json.dumps({"y": value}).encode())]
    write_tar(path, members)
    return path


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_shards_resume_exactly_on_every_backend(tmp_path, backend):
    pack(tmp_path, "webdataset", FILES, shards=2)
    with images(tmp_path, f"backend={backend}") as loader:
        batches = iter(loader)
        first = ids_of(islice(batches, 1))
        state, rest = loader.state_dict(), ids_of(batches)
    assert sorted(np.concatenate(first + rest)) == list(range(12))
    with opened(tmp_path) as loader:
        loader.load_state_dict(state)
        assert ids_of(loader) == rest


@pytest.mark.parametrize("setting", ["data.limit=5", "data.layout=raw"])
def test_a_setting_gives_the_same_samples_as_in_a_folder(tmp_path, setting):
    write_tar(tmp_path / "a.tar", reversed(FILES.items()))
    with opened(write_files(tmp_path / "folder", FILES), setting) as loose:
        with opened(tmp_path / "a.tar", setting) as packed:
            assert labelled_samples(packed, "image") == labelled_samples(loose, "image")


def test_labels_come_from_a_json_field(tmp_path):
    names, key = with_json(tmp_path / "a.tar", ["dog", "cat", "dog"]), "data.label_field=y"
    assert labels_of(names, key) == ([1, 0, 1], ["cat", "dog"])
    assert labels_of(names, key, "data.classes=[dog,cat]") == ([0, 1, 0], ["dog", "cat"])
    assert labels_of(with_json(tmp_path / "b.tar", [10, 2]), key)[0] == [10, 2]
    with pytest.raises(InputError, match="label_field=z: no "):
        opened(names, "data.label_field=z")
    with pytest.raises(InputError, match="not one class"):
        opened(with_json(tmp_path / "c.tar", [[1, 2]]), key)


def test_a_member_without_a_label_is_a_bad_file(tmp_path):
    shard, key = with_json(tmp_path / "a.tar", [3, None, 1]), "data.label_field=y"
    with pytest.raises(InputError, match=r"a\.tar/1\.jpg.*no label"):
        opened(shard, key)
    (tmp_path / "bad.txt").write_text("a.tar/1.jpg\n")
    for remedy in ("data.on_error=skip", f"data.exclude={tmp_path}/bad.txt"):
        assert labels_of(shard, key, remedy)[0] == [3, 1]


def test_data_classes_renumbers_a_parquet_files_classes(tmp_path):
    (shard,) = pack(tmp_path, "parquet", {"a/1.jpg": JPEG, "b/2.jpg": JPEG})
    assert labels_of(shard) == ([0, 1], ["a", "b"])
    assert labels_of(shard, "data.classes=[b,a]") == ([1, 0], ["b", "a"])


def test_a_folder_that_wraps_the_classes_is_skipped(tmp_path):
    write_tar(tmp_path / "a.tar", [("pets/dog/1.jpg", JPEG), ("pets/cat/1.jpg", JPEG)])
    assert labels_of(tmp_path) == ([1, 0], ["cat", "dog"])


def test_a_list_names_members_with_or_without_their_shards(tmp_path):
    write_tar(tmp_path / "a.tar", [("x.jpg", JPEG), ("y.jpg", JPEG)])
    write_tar(tmp_path / "b.tar", [("x.jpg", JPEG), ("z.jpg", JPEG)])

    def listed(text):
        (tmp_path / "list.txt").write_text(text)
        return labels_of(tmp_path, f"data.labels={tmp_path}/list.txt")[0]

    assert listed("z.jpg 0\ny.jpg 1\n") == [1, 0]
    assert listed("b.tar/x.jpg 0\na.tar/x.jpg 1\n") == [1, 0]
    with pytest.raises(InputError, match=r"may be a\.tar/x\.jpg or b\.tar/x\.jpg"):
        listed("x.jpg 0\ny.jpg 1\n")


def test_shards_of_two_splits_are_refused_for_training(tmp_path):
    for split in ("train", "test"):
        pq.write_table(pa.table({"image": [JPEG], "label": [0]}), tmp_path / f"{split}-0.parquet")
    with pytest.raises(InputError, match="different splits"):
        opened(tmp_path)
    assert labels_of(f"'{tmp_path}/train*'")[0] == [0]


def test_runs_stay_within_shards_and_follow_row_groups():
    shards = np.repeat([0, 1, 2], [70, 5, 100])
    assert runs_in_shards(shards, None).bounds.tolist() == [0, 35, 70, 75, 108, 141, 175]
    groups = np.repeat([0, 1, 0, 0], [60, 10, 5, 100])
    assert runs_in_shards(shards, groups).bounds.tolist() == [0, 60, 70, 75, 175]


@pytest.mark.parametrize("shards", [1, 10, 200])
def test_chunked_reads_long_runs_and_mixes_sorted_classes(shards):
    size = 20_000
    runs = runs_in_shards(np.arange(size) * shards // size, None)
    config = ChunkedConfig(_target_="", name="chunked", interleave=24)
    steps = list(Chunked(config, Catalog(size, 1, "", runs), Sharding(100)).plan(0).walk(0))
    assert sum(len(step.chunks) for step in steps) <= size / 20
    classes = np.array([np.bincount(step.ids * 10 // size, minlength=10) for step in steps])
    assert (classes > 0).sum(axis=1).mean() > 9.5 and classes.max() < 35


def test_only_the_same_samples_share_a_content_fingerprint(tmp_path):
    def content(path):
        with opened(path) as loader:
            return loader.workload.content_fingerprint()

    folder = content(write_files(tmp_path / "folder", FILES))
    for kind in ("webdataset", "deflated_zip", "parquet"):
        pack(tmp_path / kind, kind, dict(reversed(FILES.items())), shards=2)
        assert content(tmp_path / kind) == folder
    first, *_, last = FILES
    others = {
        "same_sizes": {name: data[:-3] + b"\0\xff\xd9" for name, data in FILES.items()},
        "swapped_classes": FILES | {first: FILES[last], last: FILES[first]},
        "fewer": dict(list(FILES.items())[1:]),
    }
    for name, files in others.items():
        pack(tmp_path / name, "webdataset", files)
        assert content(tmp_path / name) != folder


@pytest.mark.parametrize("kind", ["tar", "zip"])
@pytest.mark.parametrize("top", [".", "val"])
def test_an_empty_class_keeps_the_others_numbers_as_in_a_folder(tmp_path, kind, top):
    folder = write_files(tmp_path / "data" / top, {"ant/0.jpg": JPEG, "cat/0.jpg": JPEG})
    (folder / "bee").mkdir()
    archive = shutil.make_archive(tmp_path / "packed", kind, tmp_path / "data", top)
    labels, classes = labels_of(archive)
    assert (sorted(labels), classes) == labels_of(folder) == ([0, 2], ["ant", "bee", "cat"])


def test_folders_around_the_shards_are_classes_even_if_each_wraps_its_members(tmp_path):
    for name in ("ant", "bee", "cat"):
        (tmp_path / name).mkdir()
        write_tar(tmp_path / name / "0.tar", [("images/1.jpg", JPEG)])
    assert labels_of(tmp_path) == ([0, 1, 2], ["ant", "bee", "cat"])
    (tmp_path / "bee" / "0.tar").write_bytes(b"x" * 1024)
    assert labels_of(tmp_path, "data.on_error=skip") == ([0, 2], ["ant", "bee", "cat"])


@pytest.mark.parametrize("classes", [["n01440764", "n01443537"], ["cat", "dog"]])
def test_a_shard_for_each_class_is_not_taken_for_unlabelled_data(tmp_path, classes):
    for name in classes:
        write_tar(tmp_path / f"{name}.tar", [(f"{name}_1.JPEG", JPEG)])
    with pytest.raises(InputError, match=r"Every label would be 0.*data\.labels=folders"):
        opened(tmp_path)
    assert labels_of(tmp_path, "data.labels=folders") == ([0, 1], classes)


def test_numbered_shards_without_labels_are_one_class(tmp_path):
    for name in ("00000", "00007"):
        write_tar(tmp_path / f"{name}.tar", [(f"{name}0001.jpg", JPEG), ("1.json", b'{"url": ""}')])
    assert labels_of(tmp_path) == ([0, 0], [])


def test_a_json_field_that_is_named_like_a_label_is_pointed_out(tmp_path):
    write_tar(tmp_path / "a.tar", [("1.jpg", JPEG), ("1.json", b'{"label": 3}')])
    with pytest.raises(InputError, match=r"data\.label_field=label"):
        opened(tmp_path)


def test_skipping_a_shard_does_not_renumber_the_classes_in_silence(tmp_path):
    for number, name in enumerate(("ant", "bee", "cat")):
        write_tar(tmp_path / f"{number}.tar", [(f"{name}/1.jpg", JPEG)])
    (tmp_path / "1.tar").write_bytes(b"x" * 1024)
    with pytest.raises(InputError, match=r"1\.tar can't be read.*data\.classes"):
        opened(tmp_path, "data.on_error=skip")
    assert labels_of(tmp_path, "data.on_error=skip", "data.classes=[ant,bee,cat]")[0] == [0, 2]


def test_a_mask_beside_a_picture_is_not_a_sample_of_its_own(tmp_path):
    parts = {"jpg": JPEG, "seg.png": JPEG, "cls": b"4"}
    write_tar(tmp_path / "a.tar", [(f"0.{suffix}", data) for suffix, data in parts.items()])
    with pytest.raises(InputError, match=r"data\.media_column=jpg"):
        opened(tmp_path)
    assert labels_of(tmp_path, "data.media_column=jpg")[0] == [4]
