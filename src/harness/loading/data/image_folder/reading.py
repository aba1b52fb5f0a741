"""Reading images in Python: fetch, decode at a reduced scale, and resize."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from harness.loading.data.copies import Copy
from harness.loading.data.copy_builder import Original, Resolution
from harness.loading.data.image_folder.config import ImageFolderConfig
from harness.loading.media.image import (
    ImageInfo,
    decode_image,
    decode_view,
    is_plain,
    probe_image,
    resize_image,
)
from harness.loading.media.source import MediaError, read_bytes, unreadable
from harness.loading.media.view import View
from harness.loading.plan import Chunk
from harness.loading.workload import Block, Reader, block_array
from harness.storage.containers.path import ContainerPath
from harness.storage.location import Location, fetch_all
from harness.system import usage

_ONLY_FRAME = np.zeros((1, 1), np.int64)


@dataclass
class ImageReader(Reader):
    """Reads the images of an index. A sample's `facts` are its label and its file's size.

    With `leaves_to_dali`, a plain image stays undecoded in `bytes`, and its `image` has no rows.
    """

    root: Location
    index: pa.Table
    config: ImageFolderConfig
    seed: int = 0
    leaves_to_dali: bool = False
    copy: Copy | None = None  # under `data.layout`

    def __post_init__(self) -> None:
        decodes = self.config.decode
        self.decoder = self.copy.decoder if self.copy else "pillow" if decodes else "nothing"
        self.main_stage = "decode" if decodes else "read"
        self.content_field = "image" if decodes else "bytes"
        self.host_fields = ("facts", "bytes", "view") if self.leaves_to_dali else ("facts",)
        self.fields = (*self.host_fields, self.content_field)

    def path(self, sample_id: int) -> Location:
        if isinstance(self.root, ContainerPath):
            return self.root.member(self.index["row"][sample_id].as_py())
        return self.root / os.fsdecode(self.index["name"][sample_id].as_py())

    def describe(self, sample_id: int) -> dict[str, Any]:
        return {"path": str(self.path(sample_id)), "label": self.index["label"][sample_id].as_py()}

    def facts(self, sample_id: int) -> NDArray[np.int64]:
        return np.array([self.index[key][sample_id].as_py() for key in ("label", "size")], np.int64)

    def read(self, chunk: Chunk) -> Block:
        ids, views = chunk.ids.tolist(), self.config.views(chunk.ids, self.seed, chunk.epoch)
        contents = [b""] * len(ids) if self.copy else self._contents(ids)
        # Where every sample is one image, they are written side by side, and need no joining.
        size, is_uniform = self.config.size, self.config.decode and not self.leaves_to_dali
        images = block_array((len(ids), size, size, 3)) if is_uniform else None
        samples: dict[int, dict[str, NDArray[Any]]] = {}
        failures = {}
        for id_, data, view in zip(ids, contents, views, strict=True):
            try:
                if isinstance(data, MediaError):
                    raise data
                sample = {}
                if images is None:
                    sample = self._sample(id_, data, view)
                elif self.copy:
                    out, shown = images[len(samples), None, None], [View._make(view.tolist())]
                    self.copy.read(id_, _ONLY_FRAME, shown, lambda height, width: 1, out)
                else:
                    self._decode(id_, data, probe_image(data), view, images[len(samples)])
                samples[id_] = sample | {"facts": self.facts(id_)}
            except MediaError as error:
                failures[id_] = str(error)
        block = Block.ragged(samples, failures)
        if images is not None:
            block.arrays["image"] = images[: len(samples)]
        return block

    def _contents(self, ids: list[int]) -> Iterator[bytes | MediaError]:
        """Yield each file's bytes, or why it can't be read. Neighbours in a shard share a read."""
        paths = list(map(self.path, ids))
        if not isinstance(self.root, Path):
            for data in fetch_all(paths):
                yield unreadable(data) if isinstance(data, OSError) else data
            return
        for path in paths:
            try:
                yield read_bytes(path)
            except MediaError as error:
                yield error

    def _sample(self, id_: int, data: bytes, view: NDArray[np.float32]) -> dict[str, NDArray[Any]]:
        if not self.config.decode:
            return {"bytes": _array(data)}
        size = self.config.size
        info = probe_image(data)
        if self.leaves_to_dali and is_plain(data, info):
            return {"bytes": _array(data), "image": np.empty((0, size, 3), np.uint8), "view": view}
        image = np.empty((size, size, 3), np.uint8)
        self._decode(id_, data, info, view, image)
        if self.leaves_to_dali:
            return {"image": image, "bytes": _array(b""), "view": view}
        return {"image": image}

    def _decode(
        self, id_: int, data: bytes, info: ImageInfo, view: Any, out: NDArray[np.uint8]
    ) -> None:
        shown = View._make(view.tolist())
        decode_view(data, info, shown, out, lambda text: usage.warn(self.path(id_), text))


def open_original(file: int, source: Location, resolution: Resolution) -> Original:
    """Open an image in order to copy it."""
    data = read_bytes(source)
    warnings: list[str] = []
    try:
        info = probe_image(data)
        size = resolution.stored_size(info.height, info.width)
        image = resize_image(decode_image(data, info, min(size), warnings.append), *size)
    except MediaError as error:
        return Original(0, 0, iter([error]))
    return Original(info.height, info.width, iter([(0, image)]), warning=" ".join(warnings) or None)


def _array(data: bytes) -> NDArray[np.uint8]:
    return np.frombuffer(bytearray(data), np.uint8)  # torch takes only writable arrays
