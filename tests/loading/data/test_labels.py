"""Labels come from folders or from a list, however a spreadsheet saved it."""

from pathlib import Path

import pytest
from PIL import Image

from harness import HarnessError
from harness.loading.data.label_list import read_label_list
from tests.support.loading import small_loader
from tests.support.videos import write_video

FILES = {"cat/a 1.png": "cat", "dog/b,2.png": "big dog", "dog/é.png": "big dog"}
CLEAN = 'path,label\ncat/a 1.png,cat\n"dog/b,2.png",big dog\ndog/é.png,big dog\n'
TABS = "File\tClass\ncat/a 1.png\tcat\ndog/b,2.png\tbig dog\ndog/é.png\tbig dog"
TITLED = """My split;;
;;
ID;Label ;Image Path
1;cat;cat/a 1.png
;;
2; big dog;dog/b,2.png
3;big dog;dog/é.png;"""
SPELLED = """./cat/a 1.png,cat
"dog\\b,2.png",big dog
/data/dog/e\u0301.png,big dog
cat/a 1.png,cat"""
SAVED = {
    "clean": CLEAN.encode(),
    "a BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "UTF-16 with tabs": TABS.encode("utf-16"),
    "semicolons under a title": TITLED.encode(),
    "no header": CLEAN.partition("\n")[2].encode(),
    "spaces": "# a comment\ncat/a 1.png cat\n\ndog/b,2.png   big dog\ndog/é.png big dog".encode(),
    "other spellings": SPELLED.encode(),
}


def read(tmp_path, content):
    (tmp_path / "list.csv").write_bytes(content)
    return read_label_list(tmp_path / "list.csv", Path("/data"), [".png"])


@pytest.mark.parametrize("form", SAVED)
def test_a_list_means_the_same_however_it_was_saved(tmp_path, form):
    assert read(tmp_path, SAVED[form]) == FILES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.png,cat\na.png,dog", "line 2: a.png is labelled dog here, and cat"),
        (b"path,label\na.png,cat\nb.png,", "line 3: b.png has no label"),
        (b"a.png 1\nb 2", "line 2: it names no .png file"),
        (b"a.png 300 7", "several numbers"),
        (b"path,start,end\na.png,1,2", "unclear which holds the labels"),
        (b"youtube_id,label\nabc,cat", "names no .png file"),
        ("a.png,caf\xe9".encode("cp1252"), "line 1: this is not UTF-8"),
    ],
)
def test_a_bad_list_names_its_line(tmp_path, content, message):
    with pytest.raises(HarnessError, match=message):
        read(tmp_path, content)


@pytest.fixture(scope="module", params=["bdd_video", "image_folder"])
def labels_of(request, tmp_path_factory):
    """Return a function that gives each file's label, and the loader's classes and warnings."""
    root, extension = tmp_path_factory.mktemp("data"), "mp4" if "video" in request.param else "png"
    for name in ("train/ant/1", "train/bee/2", "train/cow/3", "val/ant/4", "val/cow/5"):
        path = root / f"{name}.{extension}"
        path.parent.mkdir(parents=True)
        write_video(path, 4) if extension == "mp4" else Image.new("RGB", (4, 4)).save(path)

    def load(folder, *overrides, listed=None):
        path = tmp_path_factory.mktemp("list") / "list.txt"
        path.write_text((listed or "").replace("EXT", extension))
        options = f"data={request.param}", f"data.labels={path if listed else 'folders'}"
        with small_loader(root / folder, *options, "backend.workers=0", *overrides) as loader:
            (batch,) = loader
            pairs = zip(batch["sample_id"].tolist(), batch["label"].tolist(), strict=True)
            found = {Path(loader.describe(i)["path"]).stem if i >= 0 else "": n for i, n in pairs}
            assert found.pop("") == -100
            return found, loader.classes, loader.warnings

    return load


def test_classes_keep_their_numbers_in_a_folder_that_lacks_one(labels_of):
    assert labels_of("train") == ({"1": 0, "2": 1, "3": 2}, ["ant", "bee", "cow"], [])
    assert labels_of("val", "data.classes=[ant,bee,cow]")[0] == {"4": 0, "5": 2}
    with pytest.raises(HarnessError, match=r"class cow, which data\.classes lacks"):
        labels_of("val", "data.classes=[ant,bee]")


def test_the_parent_of_the_splits_gets_a_warning(labels_of):
    assert "look like splits" in labels_of("")[2][0]


def test_a_list_chooses_the_files(labels_of):
    listed = "val/cow/5.EXT 2.0\ntrain/ant/1.EXT 10\n"
    found, classes, _ = labels_of("", listed=listed)
    assert (found, len(classes)) == ({"1": 10, "5": 2}, 11)
    assert len(labels_of("", "data.limit=1", listed=listed)[0]) == 1
    assert labels_of("", listed="val/ant/4.EXT x\nval/cow/5.EXT b")[:2] == (
        {"4": 1, "5": 0},
        ["b", "x"],
    )


def test_a_listed_file_that_is_not_there(labels_of):
    listed = "val/cow/5.EXT a\nval/cow/6.EXT b"
    with pytest.raises(HarnessError, match=r"6\.\w+: is in .*list\.txt, but is not there"):
        labels_of("", listed=listed)
    assert labels_of("", "data.on_error=skip", listed=listed)[0] == {"5": 0}
    with pytest.raises(HarnessError, match=r"paths start at data\.path"):
        labels_of("val", listed=listed)
