"""The image workload, which makes a catalog of images and stacks them into batches."""

from __future__ import annotations

import os
from collections.abc import Set
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from harness.loading.data.copies import Copy
from harness.loading.data.copy_builder import Originals
from harness.loading.data.image_folder.config import ImageFolderConfig
from harness.loading.data.image_folder.dali_graphs import DecodeStage, ImageGraphs, why_not_dali
from harness.loading.data.image_folder.index import (
    HASHED_FILES,
    LONGEST_RUN,
    index_images,
    runs_in_shards,
    sample_images,
    vet_images,
)
from harness.loading.data.image_folder.reading import ImageReader, open_original
from harness.loading.data.labels import NO_CLASS, Labels, LabelSource
from harness.loading.data.members import Members, hash_names
from harness.loading.data.pictures import PictureWorkload
from harness.loading.data.stacking import column, stack
from harness.loading.media.image import EXTENSIONS
from harness.loading.plan import Catalog, Chunk, Locality, Shape
from harness.loading.workload import (
    Block,
    Counters,
    DaliGraphs,
    DaliStage,
    IndexContext,
    Remark,
    Slots,
    Tensors,
)
from harness.storage.cache import digest
from harness.storage.listing import Listing, data_root
from harness.storage.location import Location
from harness.system.errors import InputError
from harness.system.notes import Notes

if TYPE_CHECKING:
    import torch


_CHUNK_SIZE = 32
_PIXELS_PER_BYTE, _USUAL_ASPECT = 3, 4 / 3  # of photographs


class ImageFolder(PictureWorkload):
    """A workload whose samples are labelled images, or with `data.decode=false` their bytes."""

    config: ImageFolderConfig
    growth = 1

    def __init__(self, config: ImageFolderConfig, context: IndexContext) -> None:
        self.config = config
        (path,) = config.locations() or [sample_images(context)]
        listing = self._find_files(path, EXTENSIONS, context)
        if self._members:
            labels, fingerprint, locality = self._index_shards(path, self._members, context)
        else:
            (labels, fingerprint), locality = self._index_folder(path, listing, context), None
        index = self._files.append_column("label", pa.array(labels.numbers))
        self._reader = ImageReader(self._root, index, config, context.seed)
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
            fingerprint,
            locality,
            chunk_size=max(_CHUNK_SIZE, config.concurrency),
            labels=labels.numbers,
        )
        shape, label = (config.size, config.size, 3), self._reader.facts(0)[0]
        if transform := self._load_transform("image", shape, "uint8", label, context.seed):
            self.fields, self.host_fields = ("facts", *transform.fields), ("facts",)

    def _index_folder(
        self, path: Location, listing: Listing | None, context: IndexContext
    ) -> tuple[Labels, str]:
        """Index loose files, and return their labels and their fingerprint."""
        config = self.config
        self._root = root = listing.root if listing else data_root(path)
        source = LabelSource(config, root, EXTENSIONS, context.seed)
        index = index_images(path, config, context, source.chosen, listing)
        self.skipped = config.tolerate(source.absent(index))
        folders = list(map(os.fsdecode, index["folders"][0].as_py()))
        available = index["files"][0].as_py()
        self._headers = _headers_if_needed(root, index, config, context, source.chosen)
        index = config.excluded().drop_files(index, root)
        self._use_files(path, index.select(["name", "size", "mtime"]), available)
        self._share_kept = source.share_kept(available)
        labels = self._label_files(source, folders)
        # Neither the folder nor modification times count: a copy of the data resumes the run.
        checksums = index["checksum"].drop_null().to_pylist()
        return labels, digest(self._names_and_sizes(), checksums, labels.fingerprint)

    def _index_shards(
        self, path: Location, members: Members, context: IndexContext
    ) -> tuple[Labels, str, Locality]:
        """Take the members of shards, and return their labels, fingerprint and runs."""
        self._root, index, files = members.root, members.root.index, members.files
        self.skipped = self.config.tolerate(members.bad)
        self._use_files(path, files, len(index))
        self._share_kept = members.share_kept
        self._headers = _headers_if_needed(self._root, files, self.config, context, None)
        labels = self._record_labels(members.label(files))
        rows = files["row"].to_numpy()
        groups = index.groups[rows] if any(index.columns) else None
        runs = runs_in_shards(index.shard_numbers[rows], groups)
        if groups is not None and (np.diff(runs.bounds) > LONGEST_RUN // 2).any():
            self.notes.warnings.append(
                "The Parquet files have large row groups, which shuffle coarsely and take much "
                f"memory. One of over {LONGEST_RUN:,} rows is read several times in an epoch. "
                "Write the files with row_group_size=100."
            )
        if 2 * len(rows) < len(index):
            self.notes.warnings.append(
                f"Only {len(rows):,} of {len(index):,} images are used. They lie apart in the "
                "shards, so they take more reads than neighbours would. To measure a part of the "
                "data, name fewer shards in data.path."
            )
        hashed = np.unique(np.linspace(0, len(rows) - 1, HASHED_FILES).astype(np.int64))
        fingerprint = digest(
            hash_names(files["name"]),
            xxhash.xxh3_64_hexdigest(files["size"].to_numpy().data),
            xxhash.xxh3_64_hexdigest(runs.bounds.data),
            self._checksums("members", hashed),
            labels.fingerprint,
        )
        return labels, fingerprint, runs

    def _use_files(self, path: Location, files: pa.Table, available: int) -> None:
        if not len(files):
            cause = "data.on_error=skip" if self.skipped else "data.exclude"
            raise InputError(f"{cause} leaves no image in {path}.")
        self._files = files
        details = {
            "files": len(files),
            "available": f"{available:,} images",
            "available_count": available,
            "sample_unit": "images",
        }
        self.notes = Notes(details)

    def _names_and_sizes(self) -> str:
        files = self._files
        return digest(files["name"].to_pylist(), files["size"].to_numpy().tobytes())

    def _v1_fingerprints(self) -> list[str]:
        return [] if self._members else [self._names_and_sizes()]

    def _originals(self) -> Originals:
        # No image has been opened yet, so its sides are estimated from its bytes.
        pixels = np.maximum(1, self._files["size"].to_numpy()) * _PIXELS_PER_BYTE
        files = self._files.append_column("frames", pa.array(np.ones(len(pixels))))
        files = files.append_column("height", pa.array(np.sqrt(pixels / _USUAL_ASPECT)))
        files = files.append_column("width", pa.array(np.sqrt(pixels * _USUAL_ASPECT)))
        return Originals(self._root, files, open_original)

    def _read_from(self, copy: Copy) -> None:
        index = self._reader.index.drop_columns("size").append_column("size", copy.sizes())
        self._reader = replace(self._reader, index=index, copy=copy)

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

    def suspects(self) -> dict[str, str]:
        if self._copy or self._headers is None:
            return super().suspects()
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
        return config.excluded().drop_files(headers, root)
    return None
