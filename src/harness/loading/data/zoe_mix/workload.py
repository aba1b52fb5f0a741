"""A mix of conversation files as a workload."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from harness.loading.data.zoe_mix.config import ZoeMixConfig
from harness.loading.data.zoe_mix.layout import Layouts
from harness.loading.data.zoe_mix.lengths import bad_rows, measure
from harness.loading.data.zoe_mix.mix_file import read_mix
from harness.loading.data.zoe_mix.reading import RowReader
from harness.loading.data.zoe_mix.remarks import mix_remarks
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

_RUN_LENGTH = 4
_ESTIMATED_ROWS = 64


class ZoeMix(SampleWorkload):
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
            f"{file.path} row {row}": why
            for file in files.values()
            for row, why in file.errors.items()
        }
        config.tolerate(self.skipped)

        used = [files[ingredient.path] for ingredient in self.mix.ingredients]
        self.selection = Selection(self.mix.ingredients, used, context.seed, config.limit)
        self._layouts = Layouts(config, ChatTokenizer(config.tokenizer, context), context.bucketed)
        self._reader = RowReader(self.selection, self._layouts)
        self.decoder, self.fields = self._reader.decoder, self._reader.fields
        self.host_fields = self._reader.host_fields
        self.growth = 1 if context.bucketed else 4
        self.catalog = self._catalog(context)
        self.notes = self._notes(list(files.values()))
        self._suspects, self._remarks = {}, {}
        if context.scanning:
            self._suspects = bad_rows(self.selection, self._layouts, context)
            self._remarks = mix_remarks(list(files), context)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has no use for the catalog, which grows with the rows."""
        return vars(self) | {"catalog": None}

    def _catalog(self, context: IndexContext) -> Catalog:
        config, selection = self.config, self.selection
        contents = [(own.source, own.path.name) for own in selection.ingredients], selection.quotas
        sizes = [(file.rows, file.left_out, file.entry.stat().st_size) for file in selection.files]
        settings = config.layout_settings(), config.pack, self._layouts.tokenizer.fingerprint
        fingerprint = digest(contents, sizes, selection.size, settings)
        basics = selection.size, self._typical_bytes(), fingerprint
        if config.pack == "none" and not context.balanced and not context.bucketed:
            return Catalog(*basics, chunk_size=_RUN_LENGTH)

        measured = measure(selection, self._layouts, context)
        config.tolerate(measured.errors)
        if measured.extents is not None and not measured.extents.any():
            raise UnsupportedError(
                "sampler.buckets needs images or videos, and this mix has only text and audio. "
                "Leave it out to balance by tokens."
            )
        groups = measured.files if config.pack == "source" else None
        return Catalog(
            *basics,
            chunk_size=_RUN_LENGTH,
            costs=measured.lengths,
            packing=None if config.pack == "none" else Packing(config.max_length, groups),
            extents=measured.extents,
        )

    def _typical_bytes(self) -> int:
        """Rough: from some rows, taking their images to be 720p and their audio 10 s."""
        config, selection = self.config, self.selection
        ids = np.arange(min(selection.size, _ESTIMATED_ROWS))
        rows = [
            selection.files[n].read(row)[0]
            for n, _, own in selection.locate(ids)
            for row in own.tolist()
        ]
        size = config.image_size
        per_image = anyres(720, 1280, size, 1, config.max_patch_grid).tiles
        tiles = sum(
            len(r["image"]) * per_image + len(r["video"]) * config.max_num_frame for r in rows
        )
        audio = sum(len(row["audio"]) for row in rows) * 640_000
        return (tiles * 3 * size * size + audio) // len(rows) + 16_000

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
        if added := self._layouts.tokenizer.added:
            notes.warnings.append(
                f"The tokenizer lacks {', '.join(added)}, which got new ids after its vocabulary."
            )
        if config.causal_mask and config.max_length >= 8192:
            notes.warnings.append(
                f"data.causal_mask takes {config.max_length**2 / 2**30:.2g} GiB for each sequence "
                "at full length. data.cu_seqlens=true gives the same boundaries in a few bytes."
            )
        if self._layouts.bucketed:
            notes.warnings.append(
                "Under sampler.buckets only a row's first image or video is read."
            )
        return notes

    def read(self, run: Chunk) -> Block:
        return self._reader.read(run)

    def describe(self, sample_id: int) -> dict[str, Any]:
        return self._reader.describe(sample_id)

    def collate(
        self, slots: Slots, shape: Shape | None, device: torch.device
    ) -> tuple[Tensors, Counters]:
        from harness.loading.data.zoe_mix.batch import collate  # indexing should not wait for torch

        return collate(slots, shape, self.config, device)

    def files(self) -> list[Location]:
        own = (path for file in self.selection.files for path in (file.entry, *file.media_files()))
        return list(dict.fromkeys(own))

    def suspects(self) -> dict[str, str]:
        return self._suspects

    def remarks(self) -> dict[str, Remark]:
        return self._remarks

    def summarise(self, delivered: Ids) -> Notes:
        selection = self.selection
        sources: dict[str, dict[str, int]] = {}
        counts = selection.counts(), selection.counts(delivered)
        for ingredient, asked, arrived in zip(selection.ingredients, *counts, strict=True):
            own = sources.setdefault(ingredient.source, {"asked": 0, "delivered": 0})
            own["asked"] += asked
            own["delivered"] += arrived
        return Notes({"sources": sources})

    def dali_stage(self, device: str) -> DaliStage | None:
        from harness.loading.data.zoe_mix.dali_stage import ImageStage

        return None if self._layouts.bucketed else ImageStage(self._reader, device)
