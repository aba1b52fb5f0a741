"""A workbook that shows what a mix holds: each file's share, and some of its conversations."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
import xlsxwriter
from PIL import Image

from harness.loading.data.zoe_mix.row_file import RowFile
from harness.loading.data.zoe_mix.rows import KINDS
from harness.loading.data.zoe_mix.workload import ZoeMix
from harness.loading.media.image import decode_image, probe_image
from harness.loading.media.source import MediaError, Source, read_bytes, require_file
from harness.loading.media.video_decode import read_frames
from harness.loading.media.video_probe import probe_video
from harness.loading.media.video_scale import Scaler
from harness.loading.shuffle import permute
from harness.storage.atomic import replacing

_CELL_CHARACTERS = 32_767  # Excel's limit
_THUMBNAIL = 160
_MOST_THUMBNAILS = 8
_MOST_ROWS = 1000
_AS_TEXT = {"strings_to_formulas": False, "strings_to_urls": False}


def write_preview(workload: ZoeMix, path: Path) -> None:
    selection = workload.selection
    with replacing(path) as draft, xlsxwriter.Workbook(str(draft), _AS_TEXT) as book:
        bold, wrapped = (
            book.add_format({"bold": True}),
            book.add_format({"text_wrap": True, "valign": "top"}),
        )
        summary = book.add_worksheet("Mix")
        _put(
            summary,
            0,
            ["sheet", "source", "file", "rows available", "ratio", "num", "rows used"],
            bold,
        )
        counts = selection.counts()
        for number, (own, file) in enumerate(
            zip(selection.ingredients, selection.files, strict=True), 1
        ):
            name = re.sub(r"[][:*?/\\'\x00-\x1f]", "_", f"{number} {own.source}")[:31]
            line = [name, own.source, str(own.path), file.usable, float(own.ratio), own.num]
            _put(summary, number, [*line, counts[number - 1]], None)
            count = min(workload.mix.xlsx_sample_num, file.usable, _MOST_ROWS)
            rows = file.row_numbers(permute(np.arange(count), max(1, file.usable), "preview"))
            _conversations(book.add_worksheet(name), file, sorted(rows.tolist()), bold, wrapped)
        available = sum(file.usable for file in selection.files)
        _put(
            summary,
            len(counts) + 1,
            ["total", None, None, available, None, None, sum(counts)],
            bold,
        )
        summary.autofit()


def _put(sheet: Any, line: int, cells: list[Any], style: Any) -> None:
    for column, cell in enumerate(cells):
        if isinstance(cell, str):  # write() would still take {=…} for a formula
            sheet.write_string(
                line, column, cell.encode(errors="replace").decode()[:_CELL_CHARACTERS], style
            )
        elif cell is not None:
            sheet.write_number(line, column, cell, style)


def _conversations(sheet: Any, file: RowFile, rows: list[int], bold: Any, wrapped: Any) -> None:
    _put(sheet, 0, ["row", "conversation", "media", "thumbnails"], bold)
    sheet.set_column(1, 1, 80)
    sheet.set_column(2, 2, 36)
    sheet.set_column_pixels(3, 2 + _MOST_THUMBNAILS, _THUMBNAIL + 8)
    for line, number in enumerate(rows, 1):
        (row,) = file.read(number)
        names, column = [], 3
        for kind, media in ((key, item) for key in KINDS for item in row[key]):
            names.append(media["path"] or f"an embedded {kind}")
            if kind != "audio" and column < 3 + _MOST_THUMBNAILS:
                try:
                    picture = _thumbnail(kind, file.source(media))
                    sheet.insert_image(
                        line, column, "thumbnail.png", {"image_data": picture, "y_offset": 4}
                    )
                    column += 1
                except MediaError as error:
                    names[-1] += f" {error}"
        text = "\n".join(f"{turn['role']}: {turn['content']}" for turn in row["messages"])
        _put(sheet, line, [number, text, "\n".join(names)], wrapped)
        lines = sum(len(part) // 80 + 1 for part in text.splitlines())
        sheet.set_row_pixels(line, min(540, max(20 * lines, (_THUMBNAIL + 8) * (column > 3))))


def _thumbnail(kind: str, source: Source) -> io.BytesIO:
    if kind == "video" and not isinstance(source, bytes):
        require_file(source)
        info = probe_video(source)
        pixels = read_frames(source, info, np.array(0), Scaler(), (info.height, info.width))
    else:
        pixels = decode_image(read_bytes(source), probe_image(source))
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(file, "PNG")
    return file
