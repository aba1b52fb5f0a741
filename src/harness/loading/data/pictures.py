"""What the video and image workloads share: labels, the copy in the cache, and a transform."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from harness.loading.data.config import VisualConfig
from harness.loading.data.copies import Copy, Originals
from harness.loading.data.labels import Labels, LabelSource
from harness.loading.plan import Catalog
from harness.loading.workload import SampleWorkload
from harness.storage.location import Location
from harness.system.notes import Notes
from harness.system.progress import Progress

if TYPE_CHECKING:
    from harness.loading.data.transformed import Transform


class PictureWorkload(SampleWorkload):
    """A workload that reads pictures from a folder of files.

    It handles `data.labels`, `data.layout` and `data.transform`. A subclass indexes and decodes.
    """

    config: VisualConfig
    catalog: Catalog
    _root: Location
    _files: pa.Table  # the files that give samples, each with its `name`, `size` and `mtime`
    _share_kept: float  # the fraction of the files that `data.limit` keeps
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

    def _label_files(self, source: LabelSource, folders: Sequence[str]) -> Labels:
        """Return the labels of `_files`, and record their classes. Call it once `notes` is set."""
        labels = source.label(self._files, folders)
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

    def files(self) -> list[Location]:
        if self._copy:
            return [*self._copy.shards()]
        return [self._root / os.fsdecode(name) for name in self._files["name"].to_pylist()]

    def suspects(self) -> dict[str, str]:
        damage = self._copy.damage() if self._copy else {}
        names = self._files["name"]
        return {str(self._root / os.fsdecode(names[n].as_py())): why for n, why in damage.items()}
