"""A folder of images as a workload."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow.compute as pc

from harness.contracts.plan import Catalog, Run, Shape
from harness.contracts.workload import (
    Block,
    DaliGraphs,
    DaliStage,
    Notes,
    Preparation,
    SampleWorkload,
    Slots,
    Tally,
    Tensors,
)
from harness.data.image_folder.config import ImageFolderConfig
from harness.data.image_folder.dali_graphs import DecodeStage, ImageGraphs, why_not_dali
from harness.data.image_folder.index import NO_CLASS, index_images, vet_images
from harness.data.image_folder.reading import ImageReader
from harness.data.image_folder.samples import sample_images
from harness.data.stacking import column, stack
from harness.storage.listing import is_single_file
from harness.storage.location import Location
from harness.storage.tables import digest

if TYPE_CHECKING:
    import torch

_RUN_LENGTH = 32


class ImageFolder(SampleWorkload):
    growth = 1

    def __init__(self, config: ImageFolderConfig, prep: Preparation) -> None:
        self.config, self.skipped = config, {}
        (path,) = config.locations() or [sample_images(prep)]
        index = index_images(path, config, prep)
        self._reader = reader = ImageReader(
            path.parent if is_single_file(path) else path, index, config
        )
        self.decoder, self.main_stage = reader.decoder, reader.main_stage
        self.fields, self.host_fields = reader.fields, reader.host_fields

        # Bad images keep their ids, since other backends learn of them only when they read them.
        self._plain = np.ones(len(index), bool)
        if prep.for_dali and config.decode and not why_not_dali(reader):
            headers = vet_images(reader.root, index, config, prep)
            bad = np.flatnonzero(headers["error"].is_valid().to_numpy()).tolist()
            config.tolerate({reader.source(id_): headers["error"][id_].as_py() for id_ in bad})
            self._plain = headers["plain"].to_numpy()

        data_bytes = pc.sum(index["size"]).as_py()
        self.catalog = Catalog(
            len(index),
            3 * config.size**2 if config.decode else data_bytes // len(index) + 1,
            digest(index["name"].to_pylist(), index["size"].to_numpy().tobytes()),
            run_length=max(_RUN_LENGTH, config.concurrency),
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

    def read(self, run: Run) -> Block:
        return self._reader.read(run)

    def describe(self, sample_id: int) -> dict[str, Any]:
        return self._reader.describe(sample_id)

    def collate(
        self, slots: Slots, shape: Shape | None, device: torch.device
    ) -> tuple[Tensors, Tally]:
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

    def dali_graphs(self, device: str, sharded: bool) -> DaliGraphs | str:
        if not self._plain.any():
            return "no image is a whole RGB or grey JPEG or PNG file"
        return why_not_dali(self._reader) or ImageGraphs(self._reader, self._plain, device)

    def dali_stage(self, device: str) -> DaliStage | None:
        return DecodeStage(self._reader, device) if self.config.decode else None
