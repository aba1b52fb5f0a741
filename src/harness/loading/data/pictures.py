"""What videos and images share: shards, labels, the copy in the cache, and a transform."""

from __future__ import annotations

import os
import zlib
from abc import abstractmethod
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from harness.loading.data.config import VisualConfig
from harness.loading.data.copies import Copy
from harness.loading.data.copy_builder import Originals
from harness.loading.data.indexing import FileIndex, Row, index_schema, name_list, versions_of
from harness.loading.data.labels import Labels, LabelSource
from harness.loading.data.members import Members
from harness.loading.media.source import MediaError, open_source
from harness.loading.plan import Catalog, Ids
from harness.loading.shuffle import uniform
from harness.loading.workload import IndexContext, SampleWorkload
from harness.storage.cache import digest
from harness.storage.containers.path import ContainerPath
from harness.storage.listing import Listing, has_shard_index, list_files
from harness.storage.location import Location
from harness.system.notes import Notes
from harness.system.progress import Progress

if TYPE_CHECKING:
    from harness.loading.data.transformed import Transform

_CHECKSUMS = index_schema({"checksum": pa.int64()})
_HASHED_BYTES = 1 << 16
_SLICE = 1 << 20  # files that are hashed at once
_PROBES, _MOST_PROBES = 16, 1024  # files whose first bytes go into the content fingerprint


class PictureWorkload(SampleWorkload):
    """A workload that reads pictures from a folder of files, or from shards.

    It handles `data.labels`, `data.layout` and `data.transform`. A subclass indexes and decodes.
    """

    config: VisualConfig
    catalog: Catalog
    _root: Location
    _files: pa.Table  # the files that give samples, each with its `name`, `size` and `mtime`
    _share_kept: float  # the fraction of the files that `data.limit` keeps
    _context: IndexContext
    _members: Members | None = None  # set if the files are in shards
    _file_labels: Ids | None = None
    _copy: Copy | None = None
    _transform: Transform | None = None
    _renumbered = False  # the labels differ from those in a state of version 1

    @abstractmethod
    def _originals(self) -> Originals:
        """Describe `_files`, for making a copy of them."""

    @abstractmethod
    def _read_from(self, copy: Copy) -> None:
        """Read all samples from this copy from now on."""

    @abstractmethod
    def _v1_fingerprints(self) -> list[str]:
        """Return the fingerprints of `_files` in a state of version 1."""

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what only indexing needs, since a spawned worker gets a copy."""
        return vars(self) | {"_context": None}

    def _find_files(
        self, path: Location, extensions: Collection[str], context: IndexContext
    ) -> Listing | None:
        """Look at `path`, and set `_members` if it holds shards.

        Return the listing, or None for loose files that this run has listed already.
        """
        config, self._context = self.config, context
        wanted = config.label_field, config.media_column
        # A missing index of shards proves nothing: this rank's cache may be empty.
        marker = context.cache_dir / config.name / f"loose-{digest(str(path.resolve()))}"
        was_loose = marker.exists() and not has_shard_index(path, extensions, context, *wanted)
        if was_loose and not context.refresh:
            return None
        context.progress.update("Listing files", 0, None)
        listing = list_files(path, extensions, context, *wanted)
        if isinstance(listing.root, ContainerPath):
            self._members = Members(listing.root, config, extensions, context.seed)
        elif not was_loose:
            with suppress(OSError):  # without the marker, the files are only listed again
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()
        return listing

    def _label_files(self, source: LabelSource, folders: Sequence[str]) -> Labels:
        """Return the labels of loose `_files`. Call it once `notes` is set."""
        return self._record_labels(source.label(self._files, folders))

    def _record_labels(self, labels: Labels) -> Labels:
        """Take these for the labels of `_files`. Call it once `notes` is set."""
        self._file_labels = labels.numbers
        self.classes, self._renumbered = labels.classes, labels.renumbered
        self.notes |= Notes({"classes": len(labels.classes)}, labels.warnings)
        return labels

    def _load_transform(
        self, field: str, shape: tuple[int, ...], dtype: str, label: Any, seed: int
    ) -> Transform | None:
        """Load `data.transform` if it is set, and try it on a sample with such pixels and label."""
        if not self.config.transform:
            return None
        from harness.loading.data.transformed import Transform, example_pixels  # brings in torch

        example = {field: example_pixels(shape, dtype)}
        if label is not None:
            example["label"] = label
        self._transform = transform = Transform(self.config.transform, seed, example)
        self.growth, self.seeds_global_generators = 1, True
        self.catalog = replace(self.catalog, sample_bytes=max(1, transform.sample_bytes))
        return transform

    def open_copy(self, cache_dir: Path, progress: Progress) -> None:
        source_bytes = pc.sum(self._files["size"]).as_py()
        figures: dict[str, Any] = {"bytes": source_bytes, "build_s": 0, "psnr_db": None}
        if self.config.reads_copy:
            self._copy = Copy(self.config, self._originals(), cache_dir, progress)
            self._read_from(self._copy)
            self.decoder = self._copy.decoder
            figures |= self._copy.figures()
        layout = {"name": self.config.layout, "source_bytes": source_bytes, **figures}
        if self._share_kept < 1:
            layout["whole_bytes"] = round(figures["bytes"] / self._share_kept)
            layout["whole_build_s"] = figures["build_s"] / self._share_kept
        self.data_bytes = figures["bytes"]
        self.notes |= Notes({"layout": layout, "data_bytes": self.data_bytes})

    def v1_fingerprints(self) -> list[str]:
        return [] if self._renumbered else self._v1_fingerprints()

    def content_fingerprint(self) -> str:
        """Hash the files' sizes, which files share a class, and the first bytes of a few.

        Names, order and the classes' numbers are left out, since packing may change all three.
        """
        sizes = self._files["size"].to_numpy()
        classes = None
        if self._file_labels is not None:
            sums = np.zeros(int(self._file_labels.max(initial=0)) + 2, np.uint64)
            for start in range(0, len(sizes), _SLICE):
                part = slice(start, start + _SLICE)
                hashes = (uniform(sizes[part], "content") * 2.0**53).astype(np.uint64)
                np.add.at(sums, self._file_labels[part].clip(-1), hashes)
            classes = digest(np.sort(sums[sums > 0]).tobytes())
        distinct, counts = np.unique(sizes, return_counts=True)
        probes = self._checksums("probes", self._probes(distinct, counts))
        histogram = zlib.crc32(counts.tobytes(), zlib.crc32(distinct.tobytes()))
        return digest(self.catalog.size, histogram, classes, sorted(probes))

    def _probes(self, distinct: Ids, counts: Ids) -> Ids:
        """Return the rows of the files with the rarest sizes, which no renaming can change."""
        rarest = np.argsort(counts + uniform(distinct, "probes"))[:_PROBES]
        rarest = rarest[: max(1, int(np.searchsorted(counts[rarest].cumsum(), _PROBES, "right")))]
        rows = np.flatnonzero(np.isin(self._files["size"].to_numpy(), distinct[rarest]))
        if len(rows) > _MOST_PROBES:  # as with bitmaps; only their order can tell them apart
            return rows[np.linspace(0, len(rows) - 1, _PROBES).astype(np.int64)]
        return rows

    def _checksums(self, purpose: str, rows: Ids) -> list[int]:
        """Return a checksum of the first bytes of these `_files`. They are cached by `purpose`."""
        # Unlike `take`, slices don't join the chunks of a large table first.
        files = pa.concat_tables([self._files.slice(row, 1) for row in rows.tolist()])
        names = files["name"].combine_chunks()
        name = digest(str(self._root.resolve()), names.to_pylist(), self.config.media_column)
        entry = self._context.cache_dir / self.config.name / f"{purpose}-v1-{name}.arrow"
        return cached_checksums(entry, self._root, names, versions_of(files), self._context)

    def files(self) -> list[Location]:
        if self._copy:
            return [*self._copy.shards()]
        if self._members:
            used = self._members.shards_of(self._files["row"].to_numpy())
            return [self._members.root.index.shards[number].location for number in used]
        return [self._root / name for name in name_list(self._files["name"])]

    def suspects(self) -> dict[str, str]:
        damage = self._copy.damage() if self._copy else {}
        names = self._files["name"]
        return {str(self._root / os.fsdecode(names[n].as_py())): why for n, why in damage.items()}


def cached_checksums(
    entry: Path, root: Location, names: pa.Array, versions: ArrayLike, context: IndexContext
) -> list[int]:
    """Return a checksum of each file's first bytes, or -1 if it can't be read."""
    paths = [root / name for name in name_list(names)]
    table = FileIndex(
        entry,
        _CHECKSUMS,
        context,
        "Indexing files",
        read=lambda file: _checksum(paths[file]),
        location=paths.__getitem__,
    ).update(names, versions)
    return list(table["checksum"].to_pylist())


def _checksum(path: Location) -> Row:
    try:
        with open_source(path) as file:
            return {"checksum": zlib.crc32(file.read(_HASHED_BYTES))}
    except (MediaError, OSError) as error:
        return {"checksum": -1, "error": str(error)}
