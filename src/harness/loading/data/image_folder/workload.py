"""The image workload, which makes a catalog of a folder's images and stacks them into batches."""

from __future__ import annotations

import os
from collections.abc import Set
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from harness.loading.data.copies import Copy, Originals, layout_notes
from harness.loading.data.image_folder.config import ImageFolderConfig
from harness.loading.data.image_folder.dali_graphs import DecodeStage, ImageGraphs, why_not_dali
from harness.loading.data.image_folder.index import index_images, sample_images, vet_images
from harness.loading.data.image_folder.reading import ImageReader, open_original
from harness.loading.data.labels import NO_CLASS, LabelSource
from harness.loading.data.stacking import column, stack
from harness.loading.media.image import EXTENSIONS
from harness.loading.plan import Catalog, Chunk, Shape
from harness.loading.workload import (
    Block,
    Counters,
    DaliGraphs,
    DaliStage,
    IndexContext,
    Remark,
    SampleWorkload,
    Slots,
    Tensors,
)
from harness.storage.cache import digest
from harness.storage.listing import data_root
from harness.storage.location import Location
from harness.system.errors import InputError
from harness.system.notes import Notes
from harness.system.progress import Progress

if TYPE_CHECKING:
    import torch

    from harness.loading.data.transformed import Transform

_CHUNK_SIZE = 32
_PIXELS_PER_BYTE, _USUAL_ASPECT = 3, 4 / 3  # of photographs


class ImageFolder(SampleWorkload):
    """A workload whose samples are labelled images, or with `data.decode=false` their bytes."""

    growth = 1

    def __init__(self, config: ImageFolderConfig, context: IndexContext) -> None:
        self.config = config
        (path,) = config.locations() or [sample_images(context)]
        root = data_root(path)
        label_source = LabelSource(config, root, EXTENSIONS, context.seed)
        index = index_images(path, config, context, label_source.chosen)
        self.skipped = config.tolerate(label_source.absent(index))
        folders = list(map(os.fsdecode, index["folders"][0].as_py()))
        self._headers = _headers_if_needed(root, index, config, context, label_source.chosen)
        index = config.excluded().drop_files(index, root)
        if not len(index):
            raise InputError(f"data.exclude leaves no image in {path}.")
        labels = label_source.label(index, folders)
        index = index.drop_columns("folders").append_column("label", pa.array(labels.numbers))
        self.classes, self._renumbered = labels.classes, labels.renumbered
        self._share_kept = label_source.share_kept(index["files"][0].as_py())
        self._originals = index.select(["name", "size", "mtime"])
        self._reader = ImageReader(root, index, config, context.seed)
        self.decoder = self._reader.decoder
        self.main_stage = self._reader.main_stage
        self.fields = self._reader.fields
        self.host_fields = self._reader.host_fields
        # Bad images keep their ids, since other backends learn of them only when they read them.
        config.tolerate(self.suspects())
        if self._headers is None:
            self._plain = np.ones(len(index), bool)
        else:
            self._plain = self._headers["plain"].to_numpy()

        data_bytes = pc.sum(index["size"]).as_py()
        self.catalog = Catalog(
            len(index),
            3 * config.size**2 if config.decode else data_bytes // len(index) + 1,
            # Neither the folder nor modification times count: a copy of the data resumes the run.
            digest(
                self._names_and_sizes(),
                index["checksum"].drop_null().to_pylist(),
                labels.fingerprint,
            ),
            chunk_size=max(_CHUNK_SIZE, config.concurrency),
            labels=labels.numbers,
        )
        details = {
            "files": len(index),
            "available": f"{index['files'][0].as_py():,} images",
            "available_count": index["files"][0].as_py(),
            "classes": len(labels.classes),
            "sample_unit": "images",
        }
        self.notes = Notes(details, labels.warnings)
        self._transform = self._load_transform(config.transform) if config.transform else None

    def _names_and_sizes(self) -> str:
        files = self._originals
        return digest(files["name"].to_pylist(), files["size"].to_numpy().tobytes())

    def v1_fingerprints(self) -> list[str]:
        return [] if self._renumbered else [self._names_and_sizes()]

    def open_copy(self, cache_dir: Path, progress: Progress) -> None:
        reader, files, copy = self._reader, self._originals, None
        if self.config.reads_copy:
            # No image has been opened yet, so its sides are estimated from its bytes.
            pixels = np.maximum(1, files["size"].to_numpy()) * _PIXELS_PER_BYTE
            files = files.append_column("frames", pa.array(np.ones(len(files))))
            files = files.append_column("height", pa.array(np.sqrt(pixels / _USUAL_ASPECT)))
            files = files.append_column("width", pa.array(np.sqrt(pixels * _USUAL_ASPECT)))
            copy = Copy(
                self.config, Originals(reader.root, files, open_original), cache_dir, progress
            )
            index = reader.index.drop_columns("size").append_column("size", copy.sizes())
            self._reader = replace(reader, index=index, copy=copy)
            self.decoder = copy.decoder
        source_bytes = pc.sum(files["size"]).as_py()
        self.notes |= layout_notes(self.config, copy, source_bytes, self._share_kept)

    def _load_transform(self, reference: str) -> Transform:
        from harness.loading.data.transformed import Transform, example_pixels  # brings in torch

        image = example_pixels((self.config.size, self.config.size, 3), "uint8")
        example = {"image": image, "label": self._reader.facts(0)[0]}
        transform = Transform(reference, self._reader.seed, example)
        self.fields, self.host_fields = ("facts", *transform.fields), ("facts",)
        self.seeds_global_generators = True
        self.catalog = replace(self.catalog, sample_bytes=max(1, transform.sample_bytes))
        return transform

    def read(self, chunk: Chunk) -> Block:
        block = self._reader.read(chunk)
        if self._transform is None or not len(block.ids):
            return block
        samples = {i: {"image": s["image"], "label": s["facts"][0]} for i, s in block.samples()}
        transformed = self._transform.apply(samples, block.failures, chunk.epoch)
        transformed.arrays["facts"] = block.arrays["facts"].reshape(len(samples), -1)
        return transformed

    def describe(self, sample_id: int) -> dict[str, Any]:
        return self._reader.describe(sample_id)

    def collate(
        self, slots: Slots, shape: Shape | None, device: torch.device
    ) -> tuple[Tensors, Counters]:
        import torch  # not at the top: indexing should not wait for it

        facts = [
            (NO_CLASS, 0) if pair is None else pair.tolist() for pair in column(slots, "facts")
        ]
        labels, sizes = zip(*facts, strict=True)
        batch = {"label": torch.tensor(labels, device=device)}
        if self._transform:
            batch = self._transform.collate(slots, device)
        elif self.config.decode:
            side = self.config.size
            batch["image"] = stack(column(slots, "image"), (side, side, 3), "uint8", device)
        else:
            nothing = torch.empty(0, dtype=torch.uint8, device=device)
            parts = [nothing if data is None else data for data in column(slots, "bytes")]
            batch["bytes"] = torch.cat(parts)
            batch["size"] = torch.tensor(list(map(len, parts)), device=device)
        return batch, {"cost": sum(sample is not None for (sample,) in slots), "bytes": sum(sizes)}

    def files(self) -> list[Location]:
        if self._reader.copy:
            return [*self._reader.copy.shards()]
        names = self._reader.index["name"].to_pylist()
        return [self._reader.root / os.fsdecode(name) for name in names]

    def suspects(self) -> dict[str, str]:
        if self._reader.copy:
            return {self.source(id_): why for id_, why in self._reader.copy.damage().items()}
        if self._headers is None:
            return {}
        errors = self._headers["error"]
        bad = np.flatnonzero(errors.is_valid().to_numpy()).tolist()
        return {self.source(id_): errors[id_].as_py() for id_ in bad}

    def remarks(self) -> dict[str, Remark]:
        if self._headers is None:
            return {}

        def sources(mask: NDArray[np.bool_]) -> list[str]:
            return [self.source(id_) for id_ in np.flatnonzero(mask).tolist()]

        turned = self._headers["turned"].to_numpy()
        readable = self._headers["error"].is_null().to_numpy()
        return {
            "rotation": Remark("have an EXIF orientation, which we apply", sources(turned)),
            "transparency": Remark(
                "have an alpha channel, which we drop", sources(self._headers["alpha"].to_numpy())
            ),
            "codec_dali": Remark(
                "are no plain JPEG or PNG, so our reader takes them in DALI's place",
                sources(readable & ~self._plain),
            ),
        }

    def dali_graphs(self, device: str, sharded: bool) -> DaliGraphs | str:
        if not self._plain.any():
            return "no image is a whole RGB or grey JPEG or PNG file"
        return why_not_dali(self._reader, sharded) or ImageGraphs(self._reader, self._plain, device)

    def dali_stage(self, device: str) -> DaliStage | None:
        return (
            DecodeStage(self._reader, device)
            if self.config.decode and not self._transform and not self.config.reads_copy
            else None
        )


def _headers_if_needed(
    root: Location,
    index: pa.Table,
    config: ImageFolderConfig,
    context: IndexContext,
    only: Set[str] | None,
) -> pa.Table | None:
    """Return the headers of the images that remain, if a scan or DALI's reader needs them.

    Other runs are spared the wait for a look at every file.
    """
    if not config.decode:
        return None
    if context.scanning or (
        context.for_dali and not why_not_dali(ImageReader(root, index, config), context.native)
    ):
        headers = vet_images(root, index, config, context, only)
        return config.excluded().drop_files(headers.append_column("name", index["name"]), root)
    return None
