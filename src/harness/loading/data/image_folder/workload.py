"""A folder of images as a workload."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow.compute as pc

from harness.loading.data.image_folder.config import ImageFolderConfig
from harness.loading.data.image_folder.dali_graphs import DecodeStage, ImageGraphs, why_not_dali
from harness.loading.data.image_folder.index import NO_CLASS, index_images, vet_images
from harness.loading.data.image_folder.reading import ImageReader
from harness.loading.data.image_folder.samples import sample_images
from harness.loading.data.stacking import column, stack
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

if TYPE_CHECKING:
    import torch

_RUN_LENGTH = 32


class ImageFolder(SampleWorkload):
    growth = 1

    def __init__(self, config: ImageFolderConfig, context: IndexContext) -> None:
        self.config, self.skipped = config, {}
        (path,) = config.locations() or [sample_images(context)]
        index = index_images(path, config, context)
        root = data_root(path)
        headers, whole = None, ImageReader(root, index, config)
        if config.decode and (context.scanning or (context.for_dali and not why_not_dali(whole))):
            headers = vet_images(root, index, config, context)
            headers = config.excluded().drop_files(
                headers.append_column("name", index["name"]), root
            )
        index = config.excluded().drop_files(index, root)
        if not len(index):
            raise InputError(f"data.exclude leaves no image in {path}.")
        self._reader, self._headers = ImageReader(root, index, config), headers
        self.decoder, self.main_stage = whole.decoder, whole.main_stage
        self.fields, self.host_fields = whole.fields, whole.host_fields
        # Bad images keep their ids, since other backends learn of them only when they read them.
        config.tolerate(self.suspects())
        self._plain = np.ones(len(index), bool) if headers is None else headers["plain"].to_numpy()

        data_bytes = pc.sum(index["size"]).as_py()
        self.catalog = Catalog(
            len(index),
            3 * config.size**2 if config.decode else data_bytes // len(index) + 1,
            digest(index["name"].to_pylist(), index["size"].to_numpy().tobytes()),
            chunk_size=max(_RUN_LENGTH, config.concurrency),
        )
        details = {
            "files": len(index),
            "available": f"{index['files'][0].as_py():,} images",
            "classes": index["classes"][0].as_py(),
            "data_bytes": data_bytes,
            "sample_unit": "images",
        }
        self.notes = Notes(details)
        if stray := int((index["label"].to_numpy() == NO_CLASS).sum()):
            self.notes.warnings.append(
                f"Images that lie beside the class folders get the label {NO_CLASS}: {stray:,}."
            )

    def read(self, run: Chunk) -> Block:
        return self._reader.read(run)

    def describe(self, sample_id: int) -> dict[str, Any]:
        return self._reader.describe(sample_id)

    def collate(
        self, slots: Slots, shape: Shape | None, device: torch.device
    ) -> tuple[Tensors, Counters]:
        import torch  # not at the top: indexing should not wait for it

        facts = [(NO_CLASS, 0) if own is None else own.tolist() for own in column(slots, "facts")]
        labels, sizes = zip(*facts, strict=True)
        batch = {"label": torch.tensor(labels, device=device)}
        if self.config.decode:
            side = self.config.size
            batch["image"] = stack(column(slots, "image"), (side, side, 3), "uint8", device)
        else:
            nothing = torch.empty(0, dtype=torch.uint8, device=device)
            parts = [nothing if own is None else own for own in column(slots, "bytes")]
            batch["bytes"] = torch.cat(parts)
            batch["size"] = torch.tensor(list(map(len, parts)), device=device)
        return batch, {"cost": sum(sample is not None for (sample,) in slots), "bytes": sum(sizes)}

    def files(self) -> list[Location]:
        names = self._reader.index["name"].to_pylist()
        return [self._reader.root / os.fsdecode(name) for name in names]

    def suspects(self) -> dict[str, str]:
        if self._headers is None:
            return {}
        errors = self._headers["error"]
        bad = np.flatnonzero(errors.is_valid().to_numpy()).tolist()
        return {self.source(id_): errors[id_].as_py() for id_ in bad}

    def remarks(self) -> dict[str, Remark]:
        if self._headers is None:
            return {}
        odd = ~self._plain & self._headers["error"].is_null().to_numpy()
        oddities = {
            "rotation": (
                self._headers["turned"].to_numpy(),
                "have an EXIF orientation, which we apply",
            ),
            "codec_dali": (
                odd,
                "are no plain JPEG or PNG, so our reader takes them in DALI's place",
            ),
        }
        return {
            kind: Remark(what, list(map(self.source, np.flatnonzero(mask).tolist())))
            for kind, (mask, what) in oddities.items()
        }

    def dali_graphs(self, device: str, sharded: bool) -> DaliGraphs | str:
        if not self._plain.any():
            return "no image is a whole RGB or grey JPEG or PNG file"
        return why_not_dali(self._reader) or ImageGraphs(self._reader, self._plain, device)

    def dali_stage(self, device: str) -> DaliStage | None:
        return DecodeStage(self._reader, device) if self.config.decode else None
