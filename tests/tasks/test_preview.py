import openpyxl

from tests.support.command import run
from tests.support.mixes import chat, write_lines, write_mix


def test_the_workbook_has_counts_conversations_and_thumbnails_and_no_formula(tmp_path):
    mix = write_mix(tmp_path / "data")
    row = chat("<image>", "=cmd|x", image="=1+1")
    write_lines(mix.with_name("odd.jsonl"), [row])
    mix.write_text(mix.read_text() + "  '{=A1/2}': {data_paths: [odd.jsonl]}\n")
    folder = run(tmp_path, "task=preview", "data=zoe_mix", f"data.path={mix}").folder

    book = openpyxl.load_workbook(folder / "preview.xlsx")
    counts = [(line[1], line[3], line[6]) for line in list(book["Mix"].values)[1:]]
    assert counts == [("chat", 30, 15), ("media", 9, 22), ("{=A1/2}", 1, 1), (None, 40, 38)]
    assert [sheet.max_row - 1 for sheet in book.worksheets[1:]] == [3, 3, 1]
    assert book["2 media"]._images
    assert list(book.worksheets[3].values)[1][1:3] == (
        "user: <image>\nassistant: =cmd|x",
        "=1+1 is missing",
    )
    assert not any(cell.data_type == "f" for sheet in book for line in sheet for cell in line)
