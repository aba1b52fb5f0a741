"""Whatever container holds a dataset, it gives the samples and labels that its folder gives."""

import random

import datasets
import pytest

from tests.support.images import encoded, picture, write_files
from tests.support.loading import small_loader
from tests.support.packing import KINDS, classes_of, labelled_samples, pack
from tests.support.videos import write_video

CLASSES = ["cat", "Dog", "猫", "sea lion", "n01440764", "a.b"]
STEMS = ["a", "b c", "é+街", "v1.2", "deep/er/d", "long" * 40]  # tar's header holds 100 bytes
FORMS = ["file", "folder", "pattern"]
OPTIONS = {"image": ["data=image_folder"], "video": ["data=bdd_video", "data.labels=folders"]}


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    """Return distinct files of each field, as pairs of an extension and bytes."""
    folder = tmp_path_factory.mktemp("media")
    kinds = [("jpg", "JPEG"), ("JPEG", "JPEG"), ("png", "PNG"), ("webp", "WEBP")] * 3
    extensions = ["mp4", "MOV", "mkv", "ts", "mp4", "avi", "mp4"]
    videos = [
        write_video(folder / f"{n}.{extension}", 5 + 3 * n, tag=n, gop=6, size=(64, 32))
        for n, extension in enumerate(extensions)
    ]
    return {
        "image": [
            (extension, encoded(picture(20 * n, 20 + n, 40 - n), kind))
            for n, (extension, kind) in enumerate(kinds)
        ],
        "video": [(path.suffix[1:], path.read_bytes()) for path in videos],
    }


def random_dataset(rng, media):
    """Return some of these files by `class/name`, in no order."""
    classes = rng.sample(CLASSES, rng.randint(2, 4))
    chosen = rng.sample(media, rng.randint(5, len(media)))
    return {
        f"{rng.choice(classes)}/{rng.choice(STEMS)}{number}.{extension}": data
        for number, (extension, data) in enumerate(chosen)
    }


def read(path, field, *options):
    """Return an epoch's samples, and the names of their classes."""
    with small_loader(path, *OPTIONS[field], "backend.workers=0", *options) as loader:
        return labelled_samples(loader, field), list(loader.classes)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("field", OPTIONS)
def test_a_container_gives_the_folders_samples_and_labels(tmp_path, media, field, kind, form):
    rng = random.Random(f"{field} {kind} {form}")
    files = random_dataset(rng, media[field])
    shards = 1 if form == "file" else rng.randint(2, 4)
    first, *_ = pack(tmp_path / "shards", kind, files, shards, field)
    path = first.parent
    if form != "folder":  # a shard that the path does not name must be left alone
        first.with_stem("train-0009").write_bytes(first.read_bytes())
        pattern = first.with_stem(f"train-{{0000..{shards - 1:04}}}")
        path = first if form == "file" else pattern

    sampler = f"sampler={rng.choice(['chunked', 'distributed', 'sequential'])}"
    expected, classes = read(write_files(tmp_path / "loose", files), field)
    samples, found_classes = read(path, field, sampler)
    assert len(expected) >= len(files)
    assert samples == expected
    numbers = list(map(str, range(len(classes))))  # a .cls member has no name for its class
    assert found_classes == (numbers if kind == "webdataset" else classes_of(files))


@pytest.mark.parametrize("field", OPTIONS)
def test_parquet_that_datasets_wrote_gives_the_folders_samples_and_labels(tmp_path, media, field):
    files = random_dataset(random.Random(field), media[field])
    feature = datasets.Image if field == "image" else datasets.Video
    label = datasets.ClassLabel(names=classes_of(files))
    table = {
        field: [{"bytes": data, "path": None} for data in files.values()],
        "label": [label.str2int(name.partition("/")[0]) for name in files],
    }
    # Casting skips the encoder of videos, which would import torchcodec.
    features = datasets.Features({field: feature(decode=False), "label": label})
    dataset = datasets.Dataset.from_dict(table).cast(features)
    for shard in range(2):
        path = tmp_path / f"hub/data/train-{shard:05}-of-00002.parquet"
        dataset.shard(2, shard).to_parquet(path, batch_size=2)
    (tmp_path / "hub/README.md").write_text("# A dataset card")
    assert read(tmp_path / "hub", field) == read(write_files(tmp_path / "loose", files), field)
