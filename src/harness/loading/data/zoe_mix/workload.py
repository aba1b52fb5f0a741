"""The zoe_mix workload, which joins the other modules of this package.

`mix_file` lists the files and maps sample ids to their rows, and `records` reads each file.
`conversation` and `rows` turn a record into a row, which `row_file` caches. `layout` works out a
row's tokens, `reading` decodes its media in a worker, and `batch` collates the results.
`v1_states` serves only to resume loader states of version 1.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import xxhash

from harness.loading.data.config import BadFilesError
from harness.loading.data.zoe_mix.config import ZoeMixConfig
from harness.loading.data.zoe_mix.layout import ChatTokenizer, LayoutBuilder, anyres
from harness.loading.data.zoe_mix.lengths import (
    Measurements,
    bad_rows,
    measure,
    measure_file,
    measured_errors,
)
from harness.loading.data.zoe_mix.mix_file import Selection, read_mix, sample_mix
from harness.loading.data.zoe_mix.reading import RowReader
from harness.loading.data.zoe_mix.records import clashing_columns
from harness.loading.data.zoe_mix.row_file import Findings, RowFile, marked_turns
from harness.loading.data.zoe_mix.v1_states import V1File, has_other_frame_counts, read_v1_file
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
        self._context = context
        self._needs_lengths = config.pack != "none" or context.balanced or context.bucketed
        self._long_rows: dict[RowFile, set[int]] = {}
        self._v1_files: dict[Location, V1File] = {}

        lengths = {}
        measures_all = (context.scanning or self._needs_lengths) and not config.limit
        if config.too_long != "fail":
            for file in files.values():
                rows = None if measures_all else self.layout_builder.rows_that_may_not_fit(file)
                lengths[file] = measure_file(file, self.layout_builder, context, rows)
            self._leave_out_long_rows(lengths)
        self.findings = Findings(files.values())
        for file, table in lengths.items():
            self.findings.add_measured(file, table, config.max_length)

        measured = self._select(files)
        self._check_lengths(measured)
        self.decoder = self._reader.decoder
        self.fields = self._reader.fields
        self.host_fields = self._reader.host_fields
        self.growth = 1 if context.bucketed else 4  # tiles go from uint8 to float32
        self.notes |= self._notes(list(files.values()))
        self._suspects = {}
        self._remarks = {}
        if context.scanning:
            builder = self.layout_builder
            if self.selection.is_limited:
                lengths = {}
                self._suspects = bad_rows(measure(self.selection, builder, context).bad)
            else:  # rows that are not selected count too, because excluding one draws another in
                if not (lengths and measures_all):
                    lengths = {
                        file: measure_file(file, builder, context) for file in files.values()
                    }
                self._suspects = bad_rows(lengths)
            self._remarks = {"clashing_columns": clashing_columns(list(files), context)}
            self._remarks |= self.findings.remarks()
            self.notes |= self._trained_tokens(lengths)

    def _leave_out_long_rows(self, lengths: dict[RowFile, pa.Table]) -> None:
        """Leave out the rows that don't fit, or that keep no label when they are cut to fit.

        This comes before any row is selected, so that no slot is planned for them.
        """
        config, errors = self.config, bad_rows(lengths, only_too_long=True)
        if config.too_long == "truncate":
            config.tolerate(errors)
        elif errors:
            self.notes.warnings.append(
                f"{len(errors):,} of the rows are longer than data.max_length={config.max_length}, "
                "and are left out."
            )
        self.skipped |= {name: why.partition(". ")[0] for name, why in errors.items()}
        for file, table in lengths.items():
            self._long_rows[file] = set(measured_errors(table, only_too_long=True))
            file.leave_out(self._long_rows[file])

    def _check_lengths(self, measured: Measurements | None) -> None:
        """Refuse selected rows that are too long now, so that none ends the run in mid-epoch."""
        builder, selection = self.layout_builder, self.selection
        if measured:
            lengths = measured.bad
        elif self.config.too_long == "fail":
            doubtful = {file: builder.rows_that_may_not_fit(file) for file in selection.files}
            lengths = {
                file: measure_file(file, builder, self._context, rows)
                for file, rows in selection.selected(doubtful).items()
            }
        else:
            return
        self.config.tolerate(bad_rows(lengths))
        if too_long := bad_rows(lengths, only_too_long=True):
            raise BadFilesError(too_long)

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
        return vars(self) | dict.fromkeys(("catalog", "findings", "_context", "_long_rows"))

    def _select(self, files: dict[Location, RowFile]) -> Measurements | None:
        """Select the samples and build the catalog. Return any lengths that the plan needs."""
        config, context, ingredients = self.config, self._context, self.mix.ingredients
        ingredient_files = [files[ingredient.path] for ingredient in ingredients]
        self.selection = Selection(ingredients, ingredient_files, context.seed, config.limit)
        self._reader = RowReader(self.selection, self.layout_builder)
        contents = [file.fingerprint() for file in ingredient_files]
        fingerprint = self._fingerprint(contents, self.layout_builder.tokenizer.fingerprint)
        self.catalog = Catalog(
            self.selection.size, self._typical_bytes(), fingerprint, chunk_size=_CHUNK_SIZE
        )
        if not self._needs_lengths:
            return None

        measured = measure(self.selection, self.layout_builder, context)
        if measured.extents is not None and not measured.extents.any():
            config.tolerate(bad_rows(measured.bad))  # missing media would be the real cause
            raise UnsupportedError(
                "sampler.buckets needs images or videos, and this mix has only text and audio. "
                "Leave it out to balance by tokens."
            )
        self.catalog = replace(self.catalog, costs=measured.lengths, extents=measured.extents)
        if config.pack != "none":
            groups = measured.files if config.pack == "source" else None
            # A media file of another size changes a length, and so which rows share a sequence.
            fingerprint = digest(fingerprint, xxhash.xxh3_64_hexdigest(measured.lengths.tobytes()))
            packing = Packing(config.max_length, groups)
            self.catalog = replace(self.catalog, fingerprint=fingerprint, packing=packing)
        return measured

    def _fingerprint(self, files: list[Any], tokenizer: str) -> str:
        """Return the mix's fingerprint, given what stands for each file and for the tokenizer."""
        config, selection = self.config, self.selection
        # The names count because they seed each file's shuffle. The folders don't.
        names = [(ingredient.source, ingredient.path.name) for ingredient in selection.ingredients]
        settings = config.layout_settings(), config.pack, tokenizer
        return digest((names, selection.quotas), files, selection.size, settings)

    def _v1_file(self, file: RowFile) -> V1File:
        if file.path not in self._v1_files:
            self._v1_files[file.path] = read_v1_file(file, self._context)
        return self._v1_files[file.path]

    def v1_fingerprints(self) -> Collection[str]:
        sizes = []
        for file in self.selection.files:
            size, shorter_rows, _ = self._v1_file(file)
            if self._needs_lengths and (
                shorter_rows.difference(file.left_out)
                or has_other_frame_counts(file, self.layout_builder)
            ):
                return []  # its plan was made from other lengths
            sizes.append((file.rows, file.left_out, size))
        tokenizers = self.layout_builder.tokenizer.v1_fingerprints(self._context)
        return [self._fingerprint(sizes, tokenizer) for tokenizer in tokenizers]

    def other_numberings(self) -> Iterator[ZoeMix]:
        """Yield this mix with ids for the rows that have them in a state of version 1.

        Long rows have ids there, unless the state was saved with `data.too_long=skip`.
        """
        seen = [{file.path: file.left_out for file in self.selection.files}]
        for long_rows in ({}, self._long_rows if self.config.too_long == "skip" else {}):
            files = {
                file.path: file.with_holes(
                    self._v1_file(file).unparsed_rows.union(file.excluded, long_rows.get(file, ()))
                )
                for file in dict.fromkeys(self.selection.files)
            }
            if (left_out := {path: file.left_out for path, file in files.items()}) not in seen:
                seen.append(left_out)
                other = copy(self)
                vars(other).update(vars(self))  # a copy has only what is pickled
                other._select(files)
                yield other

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
            "available_count": self.selection.total,
            "sample_unit": "rows",
        }
        notes = Notes(details)
        if config.path is not None and not config.tokenizer:
            notes.warnings.append(
                "data.tokenizer is not set, so each byte of text is a token. Set it to your "
                "model's to measure its real lengths and speed."
            )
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
            locations += [file.table_file, *file.media_files()]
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
        from harness.loading.data.zoe_mix.batch import ImageStage

        return None if self.layout_builder.bucketed else ImageStage(self._reader, device)
