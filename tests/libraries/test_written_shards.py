"""Shards that webdataset wrote give the samples and labels that webdataset itself reads in them."""

import json

import pytest

from tests.support.images import picture, write_files
from tests.support.loading import small_loader
from tests.support.packing import labelled_samples
from tests.support.videos import write_video

pytestmark = pytest.mark.libraries


@pytest.mark.parametrize("label_in", ["cls", "json"])
@pytest.mark.parametrize(("field", "extension"), [("image", "jpg"), ("video", "mp4")])
def test_shards_that_webdataset_wrote(tmp_path, field, extension, label_in):
    import webdataset

    with webdataset.ShardWriter(str(tmp_path / "train-%04d.tar"), maxcount=3, verbose=0) as writer:
        for number in range(8):
            media = picture(30 * number)  # webdataset encodes it
            if field == "video":
                media = write_video(tmp_path / "a.mp4", 9, tag=number).read_bytes()
            label = number % 3 if label_in == "cls" else {"kind": number % 3, "width": 128}
            sample = {extension: media, label_in: label, "txt": "a caption"}
            writer.write({"__key__": f"part/{number:06}", **sample})

    pattern = str(tmp_path / "train-{0000..0002}.tar")
    theirs = {}
    for number, sample in enumerate(webdataset.WebDataset(pattern, shardshuffle=False)):
        label = json.loads(sample[label_in])
        label = label if label_in == "cls" else label["kind"]
        theirs[f"{label}/{number}.{extension}"] = sample[extension]
    assert len(theirs) == 8

    options = [f"data={'image_folder' if field == 'image' else 'bdd_video'}", "backend.workers=0"]
    with small_loader(
        write_files(tmp_path / "loose", theirs), *options, "data.labels=folders"
    ) as loader:
        expected = labelled_samples(loader, field)
    key = "cls" if label_in == "cls" else "kind"
    with small_loader(pattern, *options, f"data.label_field={key}") as loader:
        assert labelled_samples(loader, field) == expected
