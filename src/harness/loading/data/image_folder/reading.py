"""The Python read path: fetch, decode at a reduced scale, and resize."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from harness.loading.data.image_folder.config import ImageFolderConfig
from harness.loading.media.image import decode_image, is_plain, probe_image, resize_image
from harness.loading.media.source import MediaError, read_bytes, unreadable
from harness.loading.plan import Chunk
from harness.loading.workload import Block, Reader
from harness.storage.location import Location, fetch_all
from harness.storage.s3_path import S3Path


@dataclass
class ImageReader(Reader):
    """A sample's `facts` are its label and its file's size.

    With `defers`, a plain image stays in `bytes` for DALI to decode, and has no row in `image`.
    """

    root: Location
    index: pa.Table
    config: ImageFolderConfig
    defers: bool = False

    def __post_init__(self) -> None:
        decodes = self.config.decode
        self.decoder, self.main_stage = ("opencv", "decode") if decodes else ("nothing", "read")
        self.host_fields = ("facts", "bytes") if self.defers else ("facts",)
        self.fields = (*self.host_fields, "image" if decodes else "bytes")

    def path(self, sample_id: int) -> Location:
        return self.root / os.fsdecode(self.index["name"][sample_id].as_py())

    def describe(self, sample_id: int) -> dict[str, Any]:
        return {"path": str(self.path(sample_id)), "label": self.index["label"][sample_id].as_py()}

    def facts(self, sample_id: int) -> NDArray[np.int64]:
        return np.array([self.index[key][sample_id].as_py() for key in ("label", "size")], np.int64)

    def read(self, run: Chunk) -> Block:
        samples, failures, ids = {}, {}, run.ids.tolist()
        for id_, data in zip(ids, self._contents(ids), strict=True):
            try:
                if isinstance(data, MediaError):
                    raise data
                samples[id_] = self._sample(data) | {"facts": self.facts(id_)}
            except MediaError as error:
                failures[id_] = str(error)
        return Block.ragged(samples, failures)

    def _contents(self, ids: list[int]) -> Iterator[bytes | MediaError]:
        paths = list(map(self.path, ids))
        if remote := [path for path in paths if isinstance(path, S3Path)]:
            yield from (unreadable(d) if isinstance(d, OSError) else d for d in fetch_all(remote))
            return
        for path in paths:
            try:
                yield read_bytes(path)
            except MediaError as error:
                yield error

    def _sample(self, data: bytes) -> dict[str, NDArray[np.uint8]]:
        if not self.config.decode:
            return {"bytes": _array(data)}
        size, info = self.config.size, probe_image(data)
        if self.defers and is_plain(data, info):
            return {"bytes": _array(data), "image": np.empty((0, size, 3), np.uint8)}
        image = resize_image(decode_image(data, info, least_side=size), size, size)
        return {"image": image} | ({"bytes": _array(b"")} if self.defers else {})


def _array(data: bytes) -> NDArray[np.uint8]:
    return np.frombuffer(bytearray(data), np.uint8)  # torch takes only writable arrays
