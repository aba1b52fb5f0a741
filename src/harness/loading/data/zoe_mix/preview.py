"""Write the workbook of `task=preview`: each file's share of a mix, and some of its rows."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
import xlsxwriter
from PIL import Image

from harness.loading.data.zoe_mix.conversation import MEDIA_KINDS
from harness.loading.data.zoe_mix.layout import LABELLED, LayoutBuilder
from harness.loading.data.zoe_mix.records import RowError
from harness.loading.data.zoe_mix.row_file import RowFile
from harness.loading.data.zoe_mix.rows import SWITCHED_OFF
from harness.loading.data.zoe_mix.workload import ZoeMix
from harness.loading.media.image import decode_image, probe_image
from harness.loading.media.source import MediaError, Source, read_bytes, require_file
from harness.loading.media.video_decode import read_frames
from harness.loading.media.video_probe import probe_video
from harness.loading.media.video_scale import Scaler
from harness.loading.shuffle import permute
from harness.storage.atomic import replacing

_MAX_CELL_CHARACTERS = 32_767  # Excel's limit
_MAX_SHEET_NAME = 31  # Excel's limit
_FORBIDDEN_IN_SHEET_NAMES = re.compile(r"[][:*?/\\'\x00-\x1f]")
_MAX_ROWS = 1000
_MAX_LISTED = 100_000
_MAX_THUMBNAILS = 8
_THUMBNAIL_PIXELS = 160
_THUMBNAIL_CELL_PIXELS = _THUMBNAIL_PIXELS + 8
_THUMBNAIL_COLUMN = 5  # the first of them
_TEXT_WIDTH = 80  # of the conversation's column, in characters
_AS_TEXT = {"strings_to_formulas": False, "strings_to_urls": False}


def write_preview(workload: ZoeMix, path: Path) -> None:
    """Write a summary sheet, and then a sheet of sample conversations for each file."""
    selection = workload.selection
    counts = selection.counts()
    with replacing(path) as draft, xlsxwriter.Workbook(str(draft), _AS_TEXT) as book:
        bold = book.add_format({"bold": True})
        wrapped = book.add_format({"text_wrap": True, "valign": "top"})
        summary = book.add_worksheet("Mix")
        header = ["sheet", "source", "file", "rows available", "ratio", "num", "rows used"]
        _write_line(summary, 0, header, bold)

        files = zip(selection.ingredients, selection.files, counts, strict=True)
        for line, ((source, file_path, ratio, num), file, used) in enumerate(files, 1):
            name = _FORBIDDEN_IN_SHEET_NAMES.sub("_", f"{line} {source}")[:_MAX_SHEET_NAME]
            cells = [name, source, str(file_path), file.usable, float(ratio), num, used]
            _write_line(summary, line, cells)
            rows = _sample_rows(file, workload.mix.xlsx_sample_num)
            _write_conversations(
                book.add_worksheet(name), workload.layout_builder, file, rows, bold, wrapped
            )

        available = sum(file.usable for file in selection.files)
        totals = ["total", None, None, available, None, None, sum(counts)]
        _write_line(summary, len(counts) + 1, totals, bold)
        summary.autofit()
        if unlabelled := workload.findings.places(SWITCHED_OFF):
            sheet = book.add_worksheet("No labels")
            _write_line(sheet, 0, [f"{len(unlabelled):,} of the rows {SWITCHED_OFF}"], bold)
            for line, place in enumerate(unlabelled[:_MAX_LISTED], 1):
                _write_line(sheet, line, [place])


def _sample_rows(file: RowFile, wanted: int) -> list[int]:
    """Return the numbers of some of the file's usable rows, the same ones each time."""
    count = min(wanted, file.usable, _MAX_ROWS)
    chosen = permute(np.arange(count), max(1, file.usable), "preview")
    return sorted(file.row_numbers(chosen).tolist())


def _write_line(sheet: Any, line: int, cells: list[Any], style: Any = None) -> None:
    for column, cell in enumerate(cells):
        if isinstance(cell, str):  # write() would still take {=…} for a formula
            text = cell.encode(errors="replace").decode()[:_MAX_CELL_CHARACTERS]
            sheet.write_string(line, column, text, style)
        elif cell is not None:
            sheet.write_number(line, column, cell, style)


def _write_conversations(
    sheet: Any, builder: LayoutBuilder, file: RowFile, rows: list[int], bold: Any, wrapped: Any
) -> None:
    _write_line(
        sheet, 0, ["row", "conversation", "media", "trained on", "tokens", "thumbnails"], bold
    )
    sheet.set_column(1, 1, _TEXT_WIDTH)
    sheet.set_column(2, 2, 36)
    sheet.set_column(3, 3, _TEXT_WIDTH)
    sheet.set_column(4, 4, 24)
    last_column = _THUMBNAIL_COLUMN + _MAX_THUMBNAILS - 1
    sheet.set_column_pixels(_THUMBNAIL_COLUMN, last_column, _THUMBNAIL_CELL_PIXELS)
    for line, number in enumerate(rows, 1):
        (row,) = file.read(number)
        names, thumbnails = _describe_media(file, row)
        for column, thumbnail in enumerate(thumbnails, _THUMBNAIL_COLUMN):
            options = {"image_data": thumbnail, "y_offset": 4}
            sheet.insert_image(line, column, "thumbnail.png", options)
        text = "\n".join(f"{turn['role']}: {turn['content']}" for turn in row["messages"])
        cells = [number, text, "\n".join(names), *_trained_part(builder, file, row)]
        _write_line(sheet, line, cells, wrapped)

        text_lines = sum(len(part) // _TEXT_WIDTH + 1 for part in text.splitlines())
        height = max(20 * text_lines, _THUMBNAIL_CELL_PIXELS if thumbnails else 0)
        sheet.set_row_pixels(line, min(height, 540))


def _trained_part(builder: LayoutBuilder, file: RowFile, row: dict[str, Any]) -> tuple[str, str]:
    """Return the text of the turns that have labels, and a count of the row's tokens."""
    turns = zip(row["messages"], row["trained"], strict=True)
    text = "\n".join(f"{turn['content']}<|im_end|>" for turn, is_trained in turns if is_trained)
    try:
        layout = builder.build(file, row)
    except RowError as error:
        return "", f"not loaded: {error}"
    trained = np.count_nonzero(layout.tokens[:, 1] & LABELLED)
    cut = ", since the rest of the row is cut off" * layout.is_cut
    return text * bool(trained), f"{trained:,} of {len(layout.tokens):,} trained on{cut}"


def _describe_media(file: RowFile, row: dict[str, Any]) -> tuple[list[str], list[io.BytesIO]]:
    """Return the names of a row's media, with the error after a bad one, and the thumbnails."""
    names: list[str] = []
    thumbnails: list[io.BytesIO] = []
    for kind in MEDIA_KINDS:
        for media in row[kind]:
            name = media["path"] or f"an embedded {kind}"
            if kind != "audio" and len(thumbnails) < _MAX_THUMBNAILS:
                try:
                    thumbnails.append(_thumbnail(kind, file.source(media)))
                except MediaError as error:
                    name += f" {error}"
            names.append(name)
    return names, thumbnails


def _thumbnail(kind: str, source: Source) -> io.BytesIO:
    """Return a small PNG of an image, or of a video's first frame."""
    if kind == "video" and not isinstance(source, bytes):
        require_file(source)
        info = probe_video(source)
        pixels = read_frames(source, info, np.array(0), Scaler(), (info.height, info.width))
    else:
        pixels = decode_image(read_bytes(source), probe_image(source))
    image = Image.fromarray(pixels)
    image.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    png = io.BytesIO()
    image.save(png, "PNG")
    return png
