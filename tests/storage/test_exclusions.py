"""An exclude list means the same however it was typed or saved."""

import pytest

from harness import HarnessError
from harness.storage.exclusions import read_exclusions, write_exclusions
from tests.support.images import by_path, encoded, images, picture, write_files
from tests.support.mixes import chat, mix_loader, write_lines

NAMES = ["cat/a.jpg", "cat/b.jpg", "cat/c, #1.jpg", "dog/a.jpg", "dog/é.jpg", "dogs/a.jpg"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("images"), dict.fromkeys(NAMES, encoded(picture(0))))


def excluded(folder, tmp_path, text, *overrides, encoding="utf-8"):
    (path := tmp_path / "list.txt").write_bytes(text.format(root=folder).encode(encoding))
    with images(folder, f"data.exclude={path}", "backend.workers=0", *overrides) as loader:
        kept = by_path(loader)
    return [name for name in NAMES if f"{folder}/{name}" not in kept], loader.warnings


@pytest.mark.parametrize(
    "text",
    [
        "cat/b.jpg",
        "./cat/b.jpg",
        "cat\\b.jpg",
        '"cat\\b.jpg"',
        "{root}/cat/b.jpg",
        "{root}/dog/../cat//b.jpg",
        "cat/b.jpg  # blurry, like, cat/a.jpg",
        '"cat/b.jpg" # blurry',
        "CAT/B.JPG",
        "sep=;\r\n;;\r\ncat/b.jpg;blurry;\r\n",
        '"# For data.exclude, by hand",\rcat/b.jpg,\r',
        '0,"cat/b.jpg",dog',
        "cat/b.jpg\tblurry",
        "cat/b.jpg,same as cat/a.jpg",
        "Held out\nreason,File Name\nblurry,cat/b.jpg",
    ],
)
def test_ways_to_name_a_file(folder, tmp_path, text):
    assert excluded(folder, tmp_path, text) == (["cat/b.jpg"], [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_odd_names(folder, tmp_path, encoding):
    text = "cat/c, #1.jpg\r\ndog/e\u0301.jpg"
    assert excluded(folder, tmp_path, text, encoding=encoding) == ([NAMES[2], NAMES[4]], [])


@pytest.mark.parametrize(
    "text",
    [
        "dog",
        "dog/*.jpg",
        "{root}/dog",
        "{root.name}/dog",
        "folder,path\nx,dog",
        "dog/",
        ".\\dog\\",
        "{root}/dog/",
        "dog/*",
        "Dog/",
    ],
)
def test_a_folder(folder, tmp_path, text):
    assert excluded(folder, tmp_path, text) == (NAMES[3:5], [])


def test_an_entry_that_matches_nothing_is_named(folder, tmp_path):
    names, (warning,) = excluded(folder, tmp_path, "cat/a.jpg\ncta/b.jpg\ndgo")
    assert names == ["cat/a.jpg"] and "nothing: cta/b.jpg (line 2), dgo (line 3)." in warning


@pytest.mark.parametrize("stale", ["take,cat/b.jpg", "take;cat/b.jpg", "1, cat/b.jpg"])
@pytest.mark.parametrize("others", [[], ["dog/a.jpg"]])
def test_a_stale_entry_leaves_out_no_other_file(folder, tmp_path, stale, others):
    names, (warning,) = excluded(folder, tmp_path, "\n".join([stale, *others]))
    assert names == others and stale in warning


@pytest.mark.parametrize("text", ["b.jpg", "cat/b", "b"])
def test_an_entry_that_names_a_file_only_in_part_is_refused(folder, tmp_path, text):
    with pytest.raises(HarnessError, match=r"line 1: .* may be meant for cat/b\.jpg"):
        excluded(folder, tmp_path, text)


def test_a_scans_list_may_hold_rows_copied_from_a_table(tmp_path):
    copied = '# was excluded already\n0,"cat/b.jpg",dog\n'
    (tmp_path / "list").write_text(f"{copied}# is damaged\n/data/take,2.jpg\n")
    texts = [entry.text for entry in read_exclusions(tmp_path / "list").entries]
    assert texts == ["cat/b.jpg", "/data/take,2.jpg"]


def test_written_names_are_read_back_whole(tmp_path):
    names = ["a.jpg,b.jpg", "1;2.jpg", "a.jpg # b.jpg", '"a".jpg', "#1.jpg", "a\tb.jpg", "a|b"]
    write_exclusions(tmp_path / "list", dict.fromkeys(names, "is damaged"), [])
    assert [entry.text for entry in read_exclusions(tmp_path / "list").entries] == names


def test_a_file_that_the_limit_leaves_out_is_no_typing_error(folder, tmp_path):
    for name in NAMES:
        assert excluded(folder, tmp_path, name, "data.limit=2")[1] == []


def test_rows_and_lines_of_conversations(tmp_path):
    path = write_lines(tmp_path / "data/a.jsonl", [chat(str(n)) for n in range(6)])
    path.write_text("\n" + path.read_text())
    entries = "./a.jsonl line 2", "data/a.jsonl row 1 # bad", f"{path}, line 4", "a.jsonl line 99"
    (tmp_path / "list").write_text("\n".join(entries))
    with mix_loader(path, f"data.exclude={tmp_path}/list") as loader:
        assert {loader.describe(id_)["row"] for id_ in range(3)} == {3, 4, 5}
        assert "nothing: a.jsonl line 99 (line 4)." in loader.warnings[0]
