"""The zoe_mix workload, which joins the other modules of this package.

`mix_file` lists the files, and `records` reads each. `conversation`, `chatml` and `media_slots`
turn a record into a row of `rows`, which `row_file` caches, and `selection` maps sample ids to
those. `layout` works out a row's tokens, `reading` decodes its media in a worker, and `batch`
collates the results.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from harness.loading.data.config import BadFilesError
from harness.loading.data.zoe_mix.config import ZoeMixConfig
from harness.loading.data.zoe_mix.findings import Findings, marked_turns
from harness.loading.data.zoe_mix.layout import LayoutBuilder
from harness.loading.data.zoe_mix.lengths import bad_rows, measure, measure_file
from harness.loading.data.zoe_mix.mix_file import read_mix
from harness.loading.data.zoe_mix.reading import RowReader
from harness.loading.data.zoe_mix.records import clashing_columns
from harness.loading.data.zoe_mix.row_file import RowFile
from harness.loading.data.zoe_mix.samples import sample_mix
from harness.loading.data.zoe_mix.selection import Selection
from harness.loading.data.zoe_mix.tiling import anyres
from harness.loading.data.zoe_mix.tokenizer import ChatTokenizer
from harness.loading.plan import Catalog, Chunk, Ids, Packing, Shape
from harness.loading.workload import (
    Block,
    Counters,
    DaliStage,
    IndexContext,
    Remark,
    SampleWorkload,
    Slots,
    Tensors,
)
from harness.storage.cache import digest
from harness.storage.location import Location, locate
from harness.system.errors import InputError, UnsupportedError
from harness.system.notes import Notes

if TYPE_CHECKING:
    import torch

_CHUNK_SIZE = 4
_ROWS_FOR_ESTIMATE = 64
_TYPICAL_AUDIO_BYTES = 640_000  # 10 s of float32 at 16 kHz
_TYPICAL_TOKEN_BYTES = 16_000  # the ids and flags of 2,000 tokens


class ZoeMix(SampleWorkload):
    """A weighted mix of files of conversations, with one sample for each selected row."""

    def __init__(self, config: ZoeMixConfig, context: IndexContext) -> None:
        self.config = config
        (path,) = config.locations() or [sample_mix(context)]
        self.mix = read_mix(path, config.access)
        root = locate(config.media_root, config.access) if config.media_root else None
        if root and not root.is_dir():
            raise InputError(f"data.media_root: {root} is not a folder. Give the media's folder.")
        paths = dict.fromkeys(ingredient.path for ingredient in self.mix.ingredients)
        files = {path: RowFile(path, root, config, context) for path in paths}
        self.skipped = {
            file.row_name(row): why for file in files.values() for row, why in file.errors.items()
        }
        config.tolerate(self.skipped)
        tokenizer = ChatTokenizer(config.tokenizer, context)
        self.layout_builder = LayoutBuilder(config, tokenizer, context.bucketed)
        self.notes = Notes()
        measures_all = config.too_long in ("skip", "truncate") or (
            context.scanning and not config.limit
        )

        def measure_files() -> dict[RowFile, pa.Table]:
            builder = self.layout_builder
            return {file: measure_file(file, builder, context) for file in files.values()}

        lengths = measure_files() if measures_all else {}
        if config.too_long == "skip":
            self._skip_long_rows(lengths)
        self.findings = Findings(files.values())
        for file, table in lengths.items():
            self.findings.add_measured(file, table, config.max_length)

        ingredient_files = [files[ingredient.path] for ingredient in self.mix.ingredients]
        self.selection = Selection(
            self.mix.ingredients, ingredient_files, context.seed, config.limit
        )
        self._reader = RowReader(self.selection, self.layout_builder)
        self.decoder = self._reader.decoder
        self.fields = self._reader.fields
        self.host_fields = self._reader.host_fields
        self.growth = 1 if context.bucketed else 4  # tiles go from uint8 to float32
        self.catalog = self._catalog(context)
        self.notes |= self._notes(list(files.values()))
        self._suspects = {}
        self._remarks = {}
        if context.scanning:
            if self.selection.is_limited:
                self._suspects = measure(self.selection, self.layout_builder, context).errors
            else:
                self._suspects = bad_rows(lengths or measure_files())
            self._remarks = {"clashing_columns": clashing_columns(list(files), context)}
            self._remarks |= self.findings.remarks()
            self.notes |= self._trained_tokens(lengths)

    def _skip_long_rows(self, lengths: dict[RowFile, pa.Table]) -> None:
        """Leave these rows out before any are selected, so that no slot is planned for them."""
        count = 0
        for file, table in lengths.items():
            rows = np.setdiff1d(
                np.flatnonzero(table["too_long"].to_numpy()), file.left_out
            ).tolist()
            file.leave_out(rows)
            self.skipped |= {
                file.row_name(row): table["error"][row].as_py().partition(". ")[0] for row in rows
            }
            count += len(rows)
        if count:
            self.notes.warnings.append(
                f"{count:,} of the rows are longer than data.max_length={self.config.max_length}, "
                "and are left out."
            )

    def _trained_tokens(self, lengths: dict[RowFile, pa.Table]) -> Notes:
        """Return how many of each file's tokens are trained on, with an example."""
        files = {}
        for file in dict.fromkeys(file for file in self.selection.files if file.usable):
            (row,) = file.read(int(file.row_numbers(np.zeros(1, np.int64))[0]))
            files[str(file.path)] = figures = {"example": marked_turns(row)}
            for key, name in (("tokens", "length"), ("trained", "trained")) if lengths else ():
                figures[key] = np.delete(lengths[file][name].to_numpy(), file.left_out).sum().item()
        return Notes({"trained_tokens": files})

    def __getstate__(self) -> dict[str, Any]:
        """Pickle without the catalog, which grows with the rows and which no worker needs."""
        return vars(self) | {"catalog": None, "findings": None}

    def _catalog(self, context: IndexContext) -> Catalog:
        """Return the catalog, measuring the rows only if the sampler needs their lengths."""
        config, selection = self.config, self.selection
        catalog = Catalog(
            selection.size, self._typical_bytes(), self._fingerprint(), chunk_size=_CHUNK_SIZE
        )
        plan_needs_lengths = config.pack != "none" or context.balanced or context.bucketed
        # A long row that would end the run is better found now than in the middle of an epoch.
        has_long_text = any(file.most_text_bytes > config.max_length for file in selection.files)
        may_fail = config.too_long is None and config.on_error == "fail" and has_long_text
        if not (plan_needs_lengths or may_fail or config.too_long == "fail"):
            return catalog

        measured = measure(selection, self.layout_builder, context)
        config.tolerate(measured.errors)
        if config.too_long == "fail" and measured.too_long:
            raise BadFilesError({name: measured.errors[name] for name in measured.too_long})
        if not plan_needs_lengths:
            return catalog
        if measured.extents is not None and not measured.extents.any():
            raise UnsupportedError(
                "sampler.buckets needs images or videos, and this mix has only text and audio. "
                "Leave it out to balance by tokens."
            )
        groups = measured.files if config.pack == "source" else None
        packing = None if config.pack == "none" else Packing(config.max_length, groups)
        return replace(catalog, costs=measured.lengths, packing=packing, extents=measured.extents)

    def _fingerprint(self) -> str:
        config, selection = self.config, self.selection
        names = [(ingredient.source, ingredient.path.name) for ingredient in selection.ingredients]
        sizes = [(file.rows, file.left_out, file.fingerprint_size) for file in selection.files]
        settings = config.layout_settings(), config.pack, self.layout_builder.tokenizer.fingerprint
        return digest((names, selection.quotas), sizes, selection.size, settings)

    def _typical_bytes(self) -> int:
        """Estimate a sample's bytes from a few rows, taking images to be 720p and audio 10 s."""
        config = self.config
        ids = np.arange(min(self.selection.size, _ROWS_FOR_ESTIMATE))
        tiles_per_image = anyres(720, 1280, config.image_size, 1, config.max_patch_grid).tiles
        media_bytes = 0
        for _, _, row in self.selection.read(ids):
            tiles = len(row["image"]) * tiles_per_image + len(row["video"]) * config.max_num_frame
            media_bytes += tiles * 3 * config.image_size**2
            media_bytes += len(row["audio"]) * _TYPICAL_AUDIO_BYTES
        return media_bytes // len(ids) + _TYPICAL_TOKEN_BYTES

    def _notes(self, files: list[RowFile]) -> Notes:
        config = self.config
        details = {
            "files": len(files),
            "available": f"{self.selection.total:,} rows",
            "sample_unit": "rows",
        }
        notes = Notes(details)
        if unused := sum(file.unused_media for file in files):
            notes.warnings.append(f"{unused:,} media files have no placeholder, and are left out.")
        notes.warnings += self.findings.warnings() + self.layout_builder.tokenizer.warnings()
        if config.causal_mask and config.max_length >= 8192:
            notes.warnings.append(
                f"data.causal_mask takes {config.max_length**2 / 2**30:.2g} GiB for each sequence "
                "at full length. data.cu_seqlens=true gives the same boundaries in a few bytes."
            )
        if self.layout_builder.bucketed:
            notes.warnings.append(
                "Under sampler.buckets only a row's first image or video is read."
            )
        return notes

    def read(self, chunk: Chunk) -> Block:
        return self._reader.read(chunk)

    def describe(self, sample_id: int) -> dict[str, Any]:
        return self._reader.describe(sample_id)

    def collate(
        self, slots: Slots, shape: Shape | None, device: torch.device
    ) -> tuple[Tensors, Counters]:
        from harness.loading.data.zoe_mix.batch import collate  # indexing should not wait for torch

        return collate(slots, shape, self.config, device)

    def files(self) -> list[Location]:
        locations: list[Location] = []
        for file in self.selection.files:
            locations += [file.entry, *file.media_files()]
        return list(dict.fromkeys(locations))

    def suspects(self) -> dict[str, str]:
        return self._suspects

    def remarks(self) -> dict[str, Remark]:
        return self._remarks

    def summarise(self, delivered: Ids) -> Notes:
        """Report how many rows each source was asked for, and how many it delivered."""
        selection = self.selection
        sources: dict[str, dict[str, int]] = {}
        counts = selection.counts(), selection.counts(delivered)
        for ingredient, asked, arrived in zip(selection.ingredients, *counts, strict=True):
            totals = sources.setdefault(ingredient.source, {"asked": 0, "delivered": 0})
            totals["asked"] += asked
            totals["delivered"] += arrived
        return Notes({"sources": sources})

    def dali_stage(self, device: str) -> DaliStage | None:
        from harness.loading.data.zoe_mix.dali_stage import ImageStage

        return None if self.layout_builder.bucketed else ImageStage(self._reader, device)
