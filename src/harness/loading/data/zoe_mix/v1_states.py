"""Recognise a mix in a loader state of version 1. Nothing here runs for any other purpose.

Such a state knows a file only by the size of an Arrow stream of its rows and errors. It gives a
sample id to every row that parses, also to those that are bad for another reason or switched off.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from harness.loading.data.zoe_mix.conversation import read_conversation
from harness.loading.data.zoe_mix.layout import LayoutBuilder, Video, sampled_frames
from harness.loading.data.zoe_mix.records import RowError, read_records
from harness.loading.data.zoe_mix.row_file import RowFile
from harness.loading.data.zoe_mix.rows import CONTENT, at_line, parse
from harness.loading.workload import IndexContext

_BATCH_ROWS = 1000
_COLUMNS = CONTENT | {"unused_media": pa.int32(), "error": pa.string()}
# The errors that the stream words in another way: a pattern of ours, and its replacement.
_WORDINGS = {
    r"placeholders?, but lists only (\d+) of the files$": r"placeholders, but names only \1",
    r"placeholders?, but lists no \w+$": "placeholders, but names only 0",
    "^has nothing where": "has a NoneType where",
    "^has an object where": "has a dict where",
}


class V1File(NamedTuple):
    """A file of conversations, as a state of version 1 knows it."""

    size: int
    shorter_rows: set[int]  # it takes their lengths without some of their media or columns
    unparsed_rows: set[int]  # it has no ids for them


def read_v1_file(file: RowFile, context: IndexContext) -> V1File:
    """Read a file again, to find what stands for it in a state of version 1."""
    shorter_rows, unparsed_rows = set(), set()

    def rows() -> Iterator[dict[str, Any]]:
        for number, (record, line) in enumerate(read_records(file.path, context)):
            try:
                _, row, left_over = parse(record, read_conversation)
            except RowError as error:
                unparsed_rows.add(number)
                why = error.why
                for pattern, replacement in _WORDINGS.items():
                    why = re.sub(pattern, replacement, why)
                yield {"error": at_line(line, why)}
                continue
            unused = sum(map(len, left_over.values()))
            if file.read(number)[0]["messages"] != row["messages"]:
                shorter_rows.add(number)
            yield row | {"unused_media": unused}

    schema = pa.schema(_COLUMNS, {"version": file.version})
    sink, remaining = pa.MockOutputStream(), rows()
    with pa.ipc.new_stream(sink, schema) as writer:
        while batch := list(islice(remaining, _BATCH_ROWS)):
            writer.write_batch(pa.RecordBatch.from_pylist(batch, schema))
    return V1File(int(sink.size()), shorter_rows, unparsed_rows)


def has_other_frame_counts(file: RowFile, builder: LayoutBuilder) -> bool:
    """Say whether a video gives another number of frames by its header's rate, as version 1 did."""
    limits = builder.config.max_num_frame, builder.config.max_fps
    for number in np.setdiff1d(np.flatnonzero(file.media_counts("video")), file.left_out).tolist():
        for media in file.read(number)[0]["video"]:
            with suppress(RowError):  # it has no length in either version
                video = builder.probe("video", file.source(media))
                assert isinstance(video, Video)
                if video.tiles != len(sampled_frames(video.info.frames, video.info.fps, *limits)):
                    return True
    return False
