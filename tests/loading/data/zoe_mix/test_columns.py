"""The columns beside a conversation: parts of its question, media, labels and metadata."""

import pytest

from harness import HarnessError
from tests.support.mixes import chat, mix_loader, text_and_labels, write_image, write_lines

USER, ANSWER = chat("Why?")["messages"]
SYSTEM = {"role": "system", "content": "s"}
PLAIN, SEEN = chat("Why?"), chat("<image>\nWhy?", image="a.png")
ASKED = {"question": "Why?", "answer": "ok"}


@pytest.mark.parametrize(
    ("row", "same"),
    [
        (ASKED | {"instruction": "Be brief."}, chat("Be brief.\nWhy?")),
        (ASKED | {"instruction": ""}, PLAIN),
        (ASKED | {"prompt": "Q: Why?"}, chat("Q: Why?")),
        (ASKED | {"context": "Rain."}, chat("Why?\nRain.")),
        ({"prompt": [USER], "messages": [ANSWER]}, PLAIN),
        ({"prompt": "Why?", "messages": [SYSTEM, ANSWER]}, PLAIN | {"system": "s"}),
        (PLAIN | {"prompt": "why? ", "id": "a.png", "source": "b.jpg", "score": 0}, PLAIN),
        (PLAIN | {"prompt": [USER], "file_name": "a.pdf", "meta_options": ["x"]}, PLAIN),
        (chat("Tea or milk?", choices=["tea", "milk"]), chat("Tea or milk?")),
        (PLAIN | {"image_path": "a.png"}, SEEN),
        (ASKED | {"file_name": "a.png"}, SEEN),
        (chat("<image>\nWhy?", img=["a.png"]), SEEN),
        (SEEN | {"image_path": "raw/a.png", "question": "Why?"}, SEEN),
    ],
)
def test_a_column_with_a_clear_place_is_read(tmp_path, row, same):
    write_image(tmp_path / "a.png")
    assert text_and_labels(tmp_path, row) == text_and_labels(tmp_path, same)


@pytest.mark.parametrize(
    ("row", "column"),
    [
        (ASKED | {"choices": ["Rome", "Paris"]}, "choices"),
        (ASKED | {"Options": {"A": "Rome"}}, "options"),
        (ASKED | {"query": "How?"}, "question"),
        (PLAIN | {"context": "Rain."}, "context"),
        (PLAIN | {"prompt": "How?"}, "prompt"),
        (PLAIN | {"figure": "a.PNG"}, "figure"),
        (PLAIN | {"image_1": "a.png", "image_2": "b.png"}, "image_1"),
        (SEEN | {"img": "b.png"}, "img"),
        (PLAIN | {"label": 0}, "label"),
    ],
)
def test_a_column_with_no_clear_place_makes_a_bad_row(tmp_path, row, column):
    with pytest.raises(HarnessError, match=f"line 1 has (a )?`{column}`.*[Rr]ename"):
        text_and_labels(tmp_path, row)


@pytest.mark.parametrize(
    ("answers", "labels", "kept"),
    [
        ("abc", [0, 1, "0"], [1]),
        ("abc", [0, 1, 2], [0, 1, 2]),
        ("010", [0, 1, 0], [0, 1, 2]),
        ("nyn", [0, 1, 0], None),
    ],
)
def test_the_whole_file_says_what_a_label_of_0_means(tmp_path, answers, labels, kept):
    pairs = zip(answers, labels, strict=True)
    rows = [{"prompt": "q", "completion": answer, "label": label} for answer, label in pairs]
    path = write_lines(tmp_path / "a.jsonl", rows)
    if kept is None:
        with pytest.raises(HarnessError, match="may be a class number"):
            mix_loader(path)
        return
    with mix_loader(path, "batch_size=1") as loader:
        assert sorted(loader.describe(int(b["sample_id"]))["row"] for b in loader) == kept
