"""One file of a mix, converted once into a memory-mapped Arrow table in the cache.

`Findings` gathers what the user should know about the rows, for warnings and for a scan.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from copy import copy
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from harness.loading.data.zoe_mix.config import ZoeMixConfig
from harness.loading.data.zoe_mix.conversation import MEDIA_KINDS
from harness.loading.data.zoe_mix.records import read_records
from harness.loading.data.zoe_mix.rows import (
    SCHEMA,
    SWITCHED_OFF,
    LabelMeaning,
    meaning_of_labels,
    to_row,
)
from harness.loading.media.source import Source
from harness.loading.plan import Ids
from harness.loading.workload import IndexContext, Remark
from harness.storage.cache import digest
from harness.storage.exclusions import Exclusions
from harness.storage.listing import list_files
from harness.storage.location import Location, locate
from harness.storage.tables import cached_table, map_table, table_file, table_version, values_by_row

_VERSION = 4
_BATCH_ROWS = 1000


class RowFile:
    """The rows of one file of conversations, with random access by row number.

    Rows that are bad, excluded or switched off keep their numbers, and are left out. The other rows
    are the "usable" ones.
    """

    def __init__(
        self,
        path: Location,
        media_root: Location | None,
        config: ZoeMixConfig,
        context: IndexContext,
    ) -> None:
        self.path = path
        self.media_root = media_root or path.parent
        self._access = config.access
        name = f"rows-v{_VERSION}-{digest(str(path.resolve()))}.arrow"
        self.entry = context.cache_dir / "zoe_mix" / name
        table = cached_table(
            self.entry, SCHEMA, self._source_version, lambda: self._convert(context), context
        )
        self.table_file, self._batches = table_file(table), table.to_batches()
        self.version = table_version(table)
        self.rows = len(table)

        errors = row_errors(table)
        self.excluded = _excluded_rows(config.excluded(), path, table["line"])
        self.errors = {row: why for row, why in errors.items() if row not in self.excluded}
        self.holes: set[int] = set()  # rows that count as usable, but are never delivered
        self.left_out: list[int] = []
        switched_off = self.notes().get(SWITCHED_OFF, np.empty(0, np.int64))
        self.leave_out([*errors, *self.excluded, *switched_off.tolist()])

    def leave_out(self, rows: Iterable[int]) -> None:
        self.left_out = sorted({*self.left_out, *rows})
        self.usable = self.rows - len(self.left_out)
        # For each row that is left out, the number of usable rows before it.
        self._usable_before = np.array(self.left_out, np.int64) - np.arange(len(self.left_out))

    def with_holes(self, left_out: Iterable[int]) -> "RowFile":
        """Return a copy that leaves out only these rows, and has holes for the others."""
        file = copy(self)
        file.left_out = []
        file.leave_out(left_out)
        file.holes = {*self.left_out, *self.holes} - {*file.left_out}
        return file

    def column(self, name: str) -> pa.ChunkedArray:
        return pa.chunked_array([batch[name] for batch in self._batches], SCHEMA.field(name).type)

    def media_counts(self, kind: str) -> Ids:
        """Return how many images, videos or recordings each row has."""
        return np.asarray(pc.list_value_length(self.column(kind)).fill_null(0), np.int64)

    def fingerprint(self) -> str:
        """Return a hash of the usable rows' content, in their order."""
        hashes = np.delete(self.column("hash").fill_null(0).to_numpy(), self.left_out)
        return xxhash.xxh3_64_hexdigest(hashes.tobytes())

    def __getstate__(self) -> dict[str, Any]:
        """Pickle without the rows, so that a spawned worker maps the same pages instead."""
        return vars(self) | {"_batches": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._batches = map_table(self.table_file).to_batches()

    def _source_version(self) -> str:
        listing = list_files(self.path, ("",))
        return digest(*map(listing.version, listing.names))

    def _convert(self, context: IndexContext) -> Iterator[pa.RecordBatch]:
        @cache
        def label_meaning() -> LabelMeaning:
            """Read the file once more, which only a row with a `label` of 0 calls for."""
            return meaning_of_labels(record for record, _ in read_records(self.path, context))

        records = read_records(self.path, context)
        done = 0
        while rows := [to_row(*each, label_meaning) for each in islice(records, _BATCH_ROWS)]:
            yield pa.RecordBatch.from_pylist(rows, SCHEMA)
            done += len(rows)
            context.progress.update(f"Reading {self.path.name}", done, None)

    def row_name(self, row: int) -> str:
        """Return the name that results and `data.exclude` give to a row."""
        return f"{self.path} row {row}"

    def place(self, row: int) -> str:
        """Return where a person finds a row: at its line, if the file has one for each row."""
        number, offset = divmod(row, _BATCH_ROWS)
        line = self._batches[number]["line"][offset].as_py()
        return f"{self.path} line {line}" if line else self.row_name(row)

    def notes(self) -> dict[str, Ids]:
        """Return the rows that have each note."""
        column = self.column("notes")
        pairs = pa.table({"note": pc.list_flatten(column), "row": pc.list_parent_indices(column)})
        grouped = pairs.group_by("note", use_threads=False).aggregate([("row", "list")])
        rows = (each.values.to_numpy() for each in grouped["row_list"])
        return dict(zip(grouped["note"].to_pylist(), rows, strict=True))

    def row_numbers(self, usable: Ids) -> Ids:
        """Turn positions among the usable rows into row numbers in the file."""
        return usable + np.searchsorted(self._usable_before, usable, side="right")

    def read(self, first: int, count: int = 1) -> list[dict[str, Any]]:
        """Return consecutive rows.

        Slicing the whole table would walk through all its batches. Each but the last has the same
        number of rows, so the right ones can be computed.
        """
        rows: list[dict[str, Any]] = []
        number, offset = divmod(first, _BATCH_ROWS)
        while len(rows) < count:
            rows += self._batches[number].slice(offset, count - len(rows)).to_pylist()
            number += 1
            offset = 0
        return rows

    def source(self, media: dict[str, Any]) -> Source:
        """Return the embedded bytes of an image, video or audio in a row, or else its location."""
        embedded: bytes | None = media["bytes"]
        return self._locate(media["path"]) if embedded is None else embedded

    def media_files(self) -> list[Location]:
        """Return the location of every media file that the rows name."""
        names = []
        for kind in MEDIA_KINDS:
            paths = pc.struct_field(pc.list_flatten(self.column(kind)), "path")
            names += pc.unique(paths).drop_null().to_pylist()
        return [self._locate(name) for name in names]

    def _locate(self, name: str) -> Location:
        return locate(name, self._access, self.media_root)


def _excluded_rows(exclusions: Exclusions, path: Location, lines: Any) -> set[int]:
    rows = exclusions.parts_of(path, "row", range(len(lines)))
    if exclusions.has_file(path):
        return set(range(len(lines)))
    if exclusions.entries:
        numbers = lines.fill_null(-1).to_numpy()
        excluded_lines = list(exclusions.parts_of(path, "line", numbers))
        rows.update(np.flatnonzero(np.isin(numbers, excluded_lines)).tolist())
    return rows


def row_errors(table: pa.Table) -> dict[int, str]:
    """Return the non-null values of a table's `error` column, by row number."""
    return values_by_row(table["error"])


def why_bad(row: dict[str, Any], error: Exception) -> str:
    """Return the reason to report for a row that was parsed, but can't be used."""
    why = f"line {row['line']}: {error}" if row["line"] else str(error)
    return why.encode(errors="replace").decode()


_MOST_WARNINGS = 10
_EXAMPLE_CHARACTERS = 40  # of each turn
_EXAMPLE_TURNS = 6


class Findings:
    """The rows that each note applies to. A note is worded to follow a number of rows."""

    def __init__(self, files: Iterable[RowFile]) -> None:
        self._rows: dict[str, dict[RowFile, Ids]] = defaultdict(dict)
        for file in files:
            for note, rows in file.notes().items():
                self._add(note, file, rows)

    def _add(self, note: str, file: RowFile, rows: Ids) -> None:
        hidden = list(file.excluded) if note == SWITCHED_OFF else file.left_out
        if len(rows := np.setdiff1d(rows, hidden)):
            self._rows[note][file] = np.union1d(self._rows[note].get(file, rows), rows)

    def add_measured(self, file: RowFile, lengths: pa.Table, max_length: int) -> None:
        """Add what only the rows' tokens show."""
        is_cut = lengths["too_long"].to_numpy() & (lengths["length"].to_numpy() > 0)
        self._add(
            f"are cut to data.max_length={max_length}", file, lengths["row"].to_numpy()[is_cut]
        )

    def warnings(self) -> list[str]:
        counts = {note: sum(map(len, rows.values())) for note, rows in self._rows.items()}
        warnings = []
        for note in sorted(counts, key=lambda note: (note != SWITCHED_OFF, -counts[note])):
            file, rows = next(iter(self._rows[note].items()))
            warnings.append(f"{counts[note]:,} of the rows {note}, such as {file.place(rows[0])}.")
        if (more := len(warnings) - _MOST_WARNINGS) > 0:
            warnings[_MOST_WARNINGS:] = [f"task=scan lists {more:,} more remarks on the rows."]
        return warnings

    def places(self, note: str) -> list[str]:
        by_file = self._rows.get(note, {})
        return [file.place(row) for file, rows in by_file.items() for row in rows.tolist()]

    def remarks(self) -> dict[str, Remark]:
        others = enumerate((note for note in self._rows if note != SWITCHED_OFF), 1)
        kinds = {"no_labels": SWITCHED_OFF} | {f"rows_{number}": note for number, note in others}
        return {kind: Remark(f"of the rows {n}", self.places(n)) for kind, n in kinds.items()}


def marked_turns(row: dict[str, Any]) -> str:
    """Return the start of a row's turns on one line, with what is trained on in brackets."""
    turns = []
    for message, is_trained in zip(row["messages"][:_EXAMPLE_TURNS], row["trained"], strict=False):
        text = " ".join(message["content"][: 4 * _EXAMPLE_CHARACTERS].split())
        text = text[:_EXAMPLE_CHARACTERS] + "…" * (len(text) > _EXAMPLE_CHARACTERS)
        turns.append(f"{message['role']}: " + (f"⟦{text}<|im_end|>⟧" if is_trained else text))
    return " | ".join(turns)
