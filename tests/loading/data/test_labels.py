"""Labels come from folders or from a list, however a spreadsheet saved it."""

import pickle
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

from harness import HarnessError, api
from harness.config.compose import compose
from harness.loading.data.class_list import read_class_file
from harness.loading.data.label_list import read_label_list
from harness.system.progress import Progress
from tests.support.images import encoded, images, picture, write_files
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


def read(tmp_path, content, names=(), name="list.csv"):
    (tmp_path / name).write_bytes(content)
    listed = read_label_list(tmp_path / name, Path("/data"), [".png"], lambda: names)
    listed.require_single_labels((), [".png"])
    return {key: row.label for key, row in listed.rows.items()}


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
        (b"path,split\na.png,cat", "no column of labels, only the column split"),
        (b"id,file\n10,a.png", "no column of labels"),
        (b",path\n0,a.png", "no column of labels"),
        (b"a.png train\nb.png val", "splits in the place of labels"),
        (b"a.png,a_mask.png", "files in the place of labels"),
        (b"".join(b"%d.png,a photo no%d\n" % (n, n) for n in range(20)), "another text"),
        (b"path,label\na.png,cat\nb.png,cat,dog", "line 3: dog is a cell too many"),
        (b"a.png,cat,\nb.png,cat,dog", "line 2: dog is a cell too many"),
        (b"path,label,label_2\na.png,cat,\nb.png,cat,dog", "line 3: dog is a cell too many"),
        (b"path,label\na.png,cat|dog", "line 2: cat.dog is several"),
        (b"a.png cat\nb.png dog\nc.png cat dog", "line 3: cat dog is several"),
        (b'path,label\na.png,"[1, 2, 3, 4]"', "several numbers"),
        (b"path,PredictionString\na.png,n01 1 2 30 40 n02 1 2 3 4", "several labels"),
        (b"path,start,end\na.png,1,2", "unclear which holds the labels"),
        (b"youtube_id,label\nabc,cat", "names no .png file"),
        ("a.png,caf\xe9".encode("cp1252"), "line 1: this is not UTF-8"),
    ],
)
def test_a_bad_list_names_its_line(tmp_path, content, message):
    with pytest.raises(HarnessError, match=message):
        read(tmp_path, content)


STORED = ["x/-a_000001_000011.png", "x/-a_000020_000030.png", "y/b_000005_000015.png", "y/7.png",
          "y/8.png", "y/9.png", "z/9.png"]  # fmt: skip
BY_ID = {"y/7.png": "cat", "y/8.png": "dog"}
CLIPS = {STORED[1]: "cat", STORED[2]: "dog"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("label,youtube_id,time_start,time_end,split\ncat,-a,20,30,val\ndog,b,5,15,val", CLIPS),
        ("label,id,start,end\ncat,-a,20,30\ndog,b,6,16", {STORED[1]: "cat", "b_6_16": "dog"}),
        ("youtube_id,time_start,time_end,split\nb,5,15,test", {STORED[2]: ""}),
        ("video,label\nb,dog", {STORED[2]: "dog"}),
        ("id,label\nb,cat\n8,dog", {"b": "cat", "y/8.png": "dog"}),
        ("Videos;\nid;label\n7;cat\n8;dog", BY_ID),
        ("7;cat\n8;dog", BY_ID),
        ("y/7 cat\ny/8 dog", BY_ID),
        ("ImageId,PredictionString\n7,cat 1 2 3 4 cat 5 6 7 8 \n8,dog 0 0 9 9 ", BY_ID),
        ("y/7.png\ny/8.png", dict.fromkeys(BY_ID, "")),
        ("My test set\n6\n7", {"6": "", "y/7.png": ""}),
        ("id\n7\n8", dict.fromkeys(BY_ID, "")),
        ('{"7": "cat", "8": ["dog"]}', BY_ID),
        ('[["y/7.png", "cat"], ["y/8.png", "dog"]]', BY_ID),
        ('{"id": 7, "label": "cat"}\n{"label": "dog", "id": 8}', BY_ID),
        ('{"-a": {"annotations": {"label": "cat", "segment": [20.0, 30.0]}, "subset": "val"}}',
         {STORED[1]: "cat"}),
        ('[{"id": "7", "label": "pen hitting a cup", "template": "[Thing] hitting [thing]"}]',
         {"y/7.png": "Thing hitting thing"}),
        ('[{"id": "7", "label": "cat", "template": "A photo of [class]"}]', {"y/7.png": "cat"}),
    ],
)  # fmt: skip
def test_lists_as_datasets_publish_them(tmp_path, text, expected):
    name = "list.json" if text[0] in "[{" else "list.csv"
    assert read(tmp_path, text.encode(), STORED, name) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#1.png cat\n#2.png dog\n2.png cow", {"#1.png": "cat", "2.png": "cow"}),
        ("#path,label\n#1.png,cat\n#\n2.png,cow", {"#1.png": "cat", "2.png": "cow"}),
        ("id,label\n#1,cat\n#2,dog\n2,cow", {"#1.png": "cat", "2.png": "cow"}),
        ("id,label\n#NAME?,cat\n2,cow", {"#NAME?": "cat", "2.png": "cow"}),
    ],
)
def test_a_row_whose_name_starts_with_a_hash_is_no_comment(tmp_path, text, expected):
    assert read(tmp_path, text.encode(), ["#1.png", "2.png"]) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label\n9,cat", "9 could be y/9.png or z/9.png"),
        ("id,label\n-a,cat", "-a could be"),
        ("id,image_id,label\n7,8,cat", "both id and image_id"),
        ("foo,bar\n7,cat", "unclear whether this is a header"),
        ("7 0 1 2 3 4", "several numbers"),
        ("y/7.png\ny/8.png dog", "line 1: y/7.png has no label"),
        ("".join(f"{n} {n - 6}\n" for n in (7, 8, *range(10, 40))), "number its rows"),
        ('{"7": "cat", "7": "dog"}', "key 7 twice"),
        ('{"7": ["cat", "dog"]}', "record 1: .* is several"),
        ('[{"id": 7, "label": "cat"}, {"id": 8}]', "record 2: 8 has no label"),
        ('[{"id": 7,]', "line 1, column 11"),
    ],
)
def test_unclear_ids_are_refused(tmp_path, text, message):
    with pytest.raises(HarnessError, match=message):
        read(tmp_path, text.encode(), STORED, "list.json" if text[0] in "[{" else "list.csv")


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("n01 tench, Tinca tinca\nn02 goldfish", 0),
        ("n02 2 goldfish\nn01 1 tench", 1),
        ('["n01", "n02"]', 0),
        ('{"n02": "2", "n01": "1"}', 1),
        ('{"1": ["n02", "goldfish"], "0": ["n01", "tench"]}', 0),
        ('[{"id": 6, "name": "n02"}, {"id": 5, "name": "n01"}]', 5),
    ],
)
def test_class_files_as_datasets_publish_them(tmp_path, text, first):
    path = tmp_path / ("classes.json" if text[0] in "[{" else "classes.txt")
    path.write_text(text)
    assert read_class_file(path, {"n02"}).numbers == {"n01": first, "n02": first + 1}


@pytest.mark.parametrize("number", ["+10", "10.0", "10,00", "1.000000e+01", "\uff11\uff10"])
def test_ways_to_write_a_whole_number(tmp_path, number):
    assert read(tmp_path, f"a.png;{number}".encode()) == {"a.png": "10"}


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("cat\nbig dog", 0),
        ("Class Name\r\ncat\r\nbig dog\r\n", 0),
        ("My classes;\n;\nclass;\ncat;\nbig dog;", 0),
        ("name,count\ncat,500\nbig dog,20", 0),
        ("1 cat\n2 big dog", 1),
        ("2: big dog\n1: cat", 1),
        ("id,name\n1.0,cat\n2.000e+00,big dog", 1),
        ("cat 1\nbig dog 2", 1),
        ("Animals\n1\tcat\n2\tbig dog", 1),
        (",id,name\n0,5,cat\n1,6,big dog", 5),
        ("name;label\nbig dog;1\ncat;0", 0),
    ],
)
@pytest.mark.parametrize("labels", [{"cat"}, {"1"}])
def test_a_class_file_means_the_same_however_it_was_saved(tmp_path, text, first, labels):
    (tmp_path / "classes").write_text(text)
    numbers = read_class_file(tmp_path / "classes", labels).numbers
    assert numbers == {"cat": first, "big dog": first + 1}


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["label", "tag"], {"label"}),
        (["1 cat", "2 dog"], {"2 dog"}),
        (["Boeing 737", "Airbus 320"], {"0"}),
        (["type 1", "type 2"], {"1"}),
        (["tench, Tinca tinca", "goldfish, Carassius"], {"0"}),
        (["cat", "7 up", "dog"], {"0"}),
    ],
)
def test_names_that_resemble_a_header_or_a_number_stay_whole(tmp_path, names, labels):
    (tmp_path / "classes").write_text("\n".join(names))
    assert list(read_class_file(tmp_path / "classes", labels).numbers) == names


@pytest.fixture(scope="module", params=["bdd_video", "image_folder"])
def labels_of(request, tmp_path_factory):
    """Return a function that gives each file's label, and the loader's classes and warnings."""
    root, extension = tmp_path_factory.mktemp("data"), "mp4" if "video" in request.param else "png"
    for name in ("train/ant/1", "train/bee/2", "train/cow/3", "val/ant/4", "val/cow/5"):
        path = root / f"{name}.{extension}"
        path.parent.mkdir(parents=True)
        write_video(path, 4) if extension == "mp4" else Image.new("RGB", (4, 4)).save(path)

    for name in ("ant/6", "cow/7"):
        (root / "gap" / name).parent.mkdir(parents=True)
        shutil.copy(root / f"val/ant/4.{extension}", root / f"gap/{name}.{extension}")
    write_files(root / "gap", {"bee/.gitkeep": b"", "annotations/all.json": b"{}"})
    (root / "gap/dog").mkdir()

    def load(folder, *overrides, listed=None):
        path = tmp_path_factory.mktemp("list") / "list.txt"
        path.write_text((listed or "").replace("EXT", extension))
        options = f"data={request.param}", f"data.labels={path if listed else 'folders'}"
        with small_loader(root / folder, *options, "backend.workers=0", *overrides) as loader:
            (batch,) = loader
            pairs = zip(batch["sample_id"].tolist(), batch["label"].tolist(), strict=True)
            found = {Path(loader.describe(i)["path"]).stem: n for i, n in pairs if i >= 0}
            return found, loader.classes, loader.warnings

    return load


def test_classes_keep_their_numbers_in_a_folder_that_lacks_one(labels_of):
    assert labels_of("train") == ({"1": 0, "2": 1, "3": 2}, ["ant", "bee", "cow"], [])
    assert labels_of("val", "data.classes=[ant,bee,cow]")[0] == {"4": 0, "5": 2}
    with pytest.raises(HarnessError, match=r"class cow, which data\.classes lacks"):
        labels_of("val", "data.classes=[ant,bee]")


def test_an_empty_folder_is_a_class(labels_of):
    assert labels_of("gap") == ({"6": 0, "7": 2}, ["ant", "bee", "cow", "dog"], [])
    assert labels_of("gap", "data.classes=[ant,cow]")[0] == {"6": 0, "7": 1}


def test_the_parent_of_the_splits_is_refused(labels_of):
    with pytest.raises(HarnessError, match="train, val would be classes, but look like splits"):
        labels_of("")
    assert labels_of("", "data.classes=[train,val,gap]")[0]["4"] == 1


def folder_of(path, *names):
    return write_files(path, {n: encoded(picture(at), "BMP") for at, n in enumerate(names)})


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train/a.bmp", "look like splits"),
        ("train2017/a.bmp val2017/a.bmp extra/a.bmp other/a.bmp", "look like splits"),
        ("seg_train/a.bmp seg_test/a.bmp", "look like splits"),
        ("TrainSet/a.bmp testset/a.bmp", "look like splits"),
        ("cat/a.bmp b.bmp", r"no class.*b\.bmp"),
    ],
)
def test_doubtful_folders_can_be_measured_but_not_trained_on(tmp_path, names, message):
    folder_of(tmp_path, *names.split())
    with pytest.raises(HarnessError, match=message):
        images(tmp_path)
    measured = compose(["data=image_folder", f"data.path={tmp_path}"])
    assert re.search(message, measured.open_workload(Progress(), refresh=True).notes.warnings[0])
    with images(tmp_path, "data.labels=none") as loader:
        assert (loader.classes, loader.warnings) == ([], [])


def test_classes_that_resemble_splits(tmp_path):
    classes = ["bullet_train", "car", "test_tube", "train"]
    with images(folder_of(tmp_path, *(f"{name}/a.bmp" for name in classes))) as loader:
        assert loader.classes == classes


@pytest.mark.parametrize("odd", ["-1", "NA", "2.5", "unknown"])
def test_an_odd_label_is_a_bad_row(labels_of, odd):
    listed = f"ant/1.EXT 10\nbee/2.EXT {odd}\ncow/3.EXT 2"
    with pytest.raises(HarnessError, match=rf"2\.\w+: has the label {odd} in line 2"):
        labels_of("train", listed=listed)
    assert labels_of("train", "data.on_error=skip", listed=listed)[0] == {"1": 10, "3": 2}
    named = labels_of("train", f"data.classes=['2','{odd}','10']", listed=listed)
    assert named[0] == {"1": 2, "2": 1, "3": 0}


def test_labels_from_one(labels_of, tmp_path):
    listed = "ant/1.EXT 1\nbee/2.EXT 2"
    (tmp_path / "classes").write_text("1 ant\n2 bee\n3 cow")
    numbered = f"data.classes={tmp_path}/classes"
    expected = {"1": 1, "2": 2}, ["0", "ant", "bee", "cow"], []
    assert labels_of("train", numbered, listed=listed) == expected
    assert labels_of("val", numbered)[0] == {"4": 1, "5": 3}
    for names in ("[ant,bee,cow]", "[x,y,z]"):
        with pytest.raises(HarnessError, match="may count from 1"):
            labels_of("train", f"data.classes={names}", listed=listed)
    assert labels_of("train", "data.classes=[ape,ant,bee]", listed=listed)[0] == expected[0]


def test_labels_that_differ_only_in_case_are_refused(labels_of):
    with pytest.raises(HarnessError, match="differ only in case"):
        labels_of("train", listed="ant/1.EXT Ant\nbee/2.EXT ant")


def test_a_large_label_makes_no_list_of_names(labels_of):
    found, classes, _ = labels_of("train", listed="ant/1.EXT 9999999")
    assert (found, len(classes), classes[-1], classes[:2]) == (
        {"1": 9999999},
        10**7,
        "9999999",
        ["0", "1"],
    )
    assert len(pickle.dumps(classes)) < 1000
    assert labels_of("train", listed="ant/1.EXT 200000")[1] == list(map(str, range(200001)))


@pytest.mark.parametrize("kind", ["bdd_video", "image_folder"])
def test_a_state_of_version_1_resumes_unless_an_empty_folder_shifts_its_labels(tmp_path, kind):
    folder_of(tmp_path, "b/1.bmp")
    write_video(tmp_path / "b/1.mp4", 4)
    options = f"data={kind}", "data.labels=folders", "backend.workers=0"
    with small_loader(tmp_path, *options) as loader:
        state = loader.state_dict() | {"version": 1}
        state["fingerprint"] = state["fingerprint"] | {"data": loader.workload.v1_fingerprints()[0]}
    (tmp_path / "a").mkdir()
    with small_loader(tmp_path, *options, "data.classes=[b]") as loader:
        loader.load_state_dict(state)
    api._class_lists.clear()  # as in a later run
    with small_loader(tmp_path, *options) as loader:
        assert loader.classes == ["a", "b"]
        with pytest.raises(HarnessError, match="data"):
            loader.load_state_dict(state)


def test_a_state_is_refused_once_its_ids_mean_other_images_or_labels(tmp_path):
    folder = folder_of(tmp_path / "data", "a/1.bmp", "b/1.bmp")

    def resume(state, *overrides):
        with images(folder, "backend.workers=0", *overrides) as loader:
            if state:
                loader.load_state_dict(state)
            return loader.state_dict()

    state = resume(None)
    (tmp_path / "list").write_text("b/1.bmp b\na/1.bmp a")  # ids follow the names, not the rows
    assert resume(state, f"data.labels={tmp_path}/list") == state
    with pytest.raises(HarnessError, match="data"):
        resume(state, "data.classes=[b,a]")
    folder_of(folder, "b/1.bmp", "a/1.bmp")  # the same names and sizes
    with pytest.raises(HarnessError, match="data"):
        resume(state)


def test_a_list_chooses_the_files(labels_of):
    listed = "val/cow/5.EXT 2.0\ntrain/ant/1.EXT 10\n"
    found, classes, _ = labels_of("", listed=listed)
    assert (found, len(classes)) == ({"1": 10, "5": 2}, 11)
    assert len(labels_of("", "data.limit=1", listed=listed)[0]) == 1
    assert labels_of("", listed="val/ant/4.EXT x\nval/cow/5.EXT b")[:2] == (
        {"4": 1, "5": 0},
        ["b", "x"],
    )


def test_a_list_without_labels_takes_them_from_the_folders(labels_of):
    assert labels_of("train", listed="cow/3.EXT") == ({"3": 2}, ["ant", "bee", "cow"], [])
    assert labels_of("train", listed="2")[0] == {"2": 1}
    with pytest.raises(HarnessError, match="no class folders"):
        labels_of("train/cow", listed="3.EXT")


def test_folders_that_an_earlier_list_numbered_from_one_are_refused(tmp_path):
    folder = folder_of(tmp_path / "data", "ant/1.bmp", "ant/2.bmp", "bee/3.bmp")
    (tmp_path / "train").write_text("ant/1.bmp 1\nant/2.bmp 1\nbee/3.bmp 2")
    (tmp_path / "test").write_text("bee/3.bmp")
    with images(folder, f"data.labels={tmp_path}/train") as loader:
        assert loader.classes == ["0", "ant", "bee"]
    with pytest.raises(HarnessError, match=r"data\.classes"):
        images(folder, f"data.labels={tmp_path}/test")


def test_a_listed_file_that_is_not_there(labels_of):
    listed = "val/cow/5.EXT a\nval/cow/6.EXT b"
    with pytest.raises(HarnessError, match=r"6\.\w+: is in .*list\.txt, but is not there"):
        labels_of("", listed=listed)
    assert labels_of("", "data.on_error=skip", listed=listed)[0] == {"5": 0}
    with pytest.raises(HarnessError, match=r"paths start at data\.path"):
        labels_of("val", listed=listed)
