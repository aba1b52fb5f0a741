"""One file of the mix: its rows, as a memory-mapped `datasets` table in the cache."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.loading.data.zoe_mix.config import ZoeMixConfig
from harness.loading.data.zoe_mix.records import read_records
from harness.loading.data.zoe_mix.rows import KINDS, SCHEMA, to_row
from harness.loading.media.source import Source
from harness.loading.plan import Ids
from harness.loading.workload import IndexContext
from harness.storage.cache import digest
from harness.storage.listing import list_files
from harness.storage.location import Location, locate
from harness.storage.tables import cached_table, table_version

_VERSION = 1
_BATCH = 1000


class RowFile:
    def __init__(
        self,
        path: Location,
        media_root: Location | None,
        config: ZoeMixConfig,
        context: IndexContext,
    ) -> None:
        self._access = config.access
        self.path, self.media_root = path, media_root or path.parent
        self.entry = (
            context.cache_dir / "zoe_mix" / f"rows-v{_VERSION}-{digest(str(path.resolve()))}.arrow"
        )
        table = cached_table(
            self.entry, SCHEMA, self._version, lambda: self._convert(context), context
        )
        self.version = table_version(table)
        # It pickles as its path, so a spawned worker maps the same pages.
        self._rows = datasets.Dataset.from_file(str(self.entry))
        bad = (
            pc.indices_nonzero(table["error"].is_valid())
            if table["error"].null_count < len(table)
            else []
        )
        self.errors: dict[int, str] = {
            row.as_py(): table["error"][row.as_py()].as_py() for row in bad
        }
        excluded = {row for row in config.excluded().rows_of(path) if row < len(table)}
        self.left_out = sorted(self.errors.keys() | excluded)
        self.errors = {row: why for row, why in self.errors.items() if row not in excluded}
        self._good_before_bad = np.array(self.left_out, np.int64) - np.arange(len(self.left_out))
        self.rows, self.usable = len(table), len(table) - len(self.left_out)
        self.unused_media: int = pc.sum(table["unused_media"]).as_py() or 0

    def _version(self) -> str:
        listing = list_files(self.path, ("",))
        return digest(*map(listing.version, listing.names))

    def _convert(self, context: IndexContext) -> Iterator[pa.RecordBatch]:
        records, done = read_records(self.path, context), 0
        while rows := [to_row(*record) for record in islice(records, _BATCH)]:
            yield pa.RecordBatch.from_pylist(rows, SCHEMA)
            done += len(rows)
            context.progress.update(f"Reading {self.path.name}", done, None)

    def row_numbers(self, usable: Ids) -> Ids:
        """Where in the file these of its usable rows stand."""
        return usable + np.searchsorted(self._good_before_bad, usable, side="right")

    def read(self, first: int, count: int = 1) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = self._rows.data.fast_slice(first, count).to_pylist()
        return rows

    def source(self, media: dict[str, Any]) -> Source:
        embedded: bytes | None = media["bytes"]
        return self._media(media["path"]) if embedded is None else embedded

    def _media(self, name: str) -> Location:
        return locate(name, self._access, self.media_root)

    def media_files(self) -> list[Location]:
        columns = (pc.list_flatten(self._rows.data.table[kind]) for kind in KINDS)
        names = (pc.unique(pc.struct_field(column, "path")).drop_null() for column in columns)
        return [self._media(name) for own in names for name in own.to_pylist()]
