"""Detecting a text file's encoding."""

import json

import pytest

from harness.storage.text import detect_encoding, read_lines

SENTENCE = "今天早上，银行的职员在河边慢慢地行走。\n"
METADATA = "The quick brown fox jumps over the lazy dog. " * 5
CHINESE = {
    "two characters": "银行",
    "one line": SENTENCE,
    "many lines": SENTENCE * 200,
    "emoji and Latin": "音乐GPU😀2024重慶，😀女儿GPU。\n" * 20,
    "mostly English": (json.dumps({"a": METADATA, "b": SENTENCE}, ensure_ascii=False) + "\n") * 50,
}


@pytest.mark.parametrize("encoding", ["utf-8", "gb18030"])
@pytest.mark.parametrize("text", CHINESE.values(), ids=CHINESE)
def test_chinese_without_a_byte_order_mark(text, encoding):
    assert detect_encoding(text.encode(encoding)) == encoding


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", [*CHINESE.values(), METADATA], ids=[*CHINESE, "English"])
def test_utf_16_without_a_byte_order_mark(text, encoding):
    assert detect_encoding(f"{text}\n".encode(encoding)) == encoding


@pytest.mark.parametrize(
    "encoding", ["utf-8", "gb18030", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
)
def test_a_byte_order_mark_wins_and_is_not_part_of_the_text(tmp_path, encoding):
    data = "\ufeff银行\r\na".encode(encoding)
    assert detect_encoding(data) == detect_encoding(data, assumed="big5") == encoding
    (tmp_path / "a").write_bytes(data)
    assert read_lines(tmp_path / "a") == ["银行", "a"]


@pytest.mark.parametrize("text", ["", "plain", "•→★ ©®", "aЖb中λé\x01", "中\ufffd\ufffd", "Ã©Ã¨"])
def test_valid_utf_8_is_utf_8_however_odd_its_text(text):
    assert detect_encoding(text.encode()) == "utf-8"


@pytest.mark.parametrize("encoding", ["utf-8", "gb18030"])
def test_a_few_bad_bytes_change_nothing(encoding):
    lines = (SENTENCE * 10).encode(encoding)
    assert detect_encoding(lines + b"\xff\n" + lines + b"\xe9\n" + lines) == encoding


@pytest.mark.parametrize("cut", [1, 2, 3])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [("长" * 1000, "utf-8"), (SENTENCE * 9 + "😀", "gb18030"), (SENTENCE * 9 + "😀", "utf-16-be")],
    ids=["utf-8", "gb18030", "utf-16-be"],
)
def test_a_head_that_ends_in_the_middle_of_a_character(text, encoding, cut):
    assert detect_encoding(text.encode(encoding)[:-cut]) == encoding


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("big5", "臺灣的長城很長，銀行在這裡，我們聽音樂。\n"),
        ("shift_jis", "今日は天気がいいので、公園へ散歩に行きました。\n"),
        ("cp1252", "Les élèves préfèrent le café crème à Zürich.\n"),
        ("cp1252", METADATA + "I don\u2019t think it\u2019s the bank\u2019s fault.\n"),
        ("cp1251", "Сегодня хорошая погода, и мы пошли гулять в парк.\n"),
        ("utf-32-le", SENTENCE),
        ("utf-8", SENTENCE + "\0\0\n"),
    ],
    ids=lambda value: value if len(value) < 10 else "",
)
def test_other_encodings_are_refused_unless_named(encoding, text):
    data = (text * 5).encode(encoding)
    assert detect_encoding(data) is None
    assert detect_encoding(data, assumed=encoding) == encoding


def test_a_list_keeps_the_bytes_of_a_file_name_that_is_not_utf_8(tmp_path):
    (tmp_path / "a").write_bytes(b"caf\xe9s.jpg")
    assert read_lines(tmp_path / "a") == ["caf\udce9s.jpg"]
