"""Decoding images with DALI, on the CPU or the GPU.

In `ImageGraphs`, DALI also reads the files. Where it can't, `DecodeStage` is fed their bytes.
"""

from __future__ import annotations

import ipaddress
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlparse

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from harness.loading.data.image_folder.config import ImageFolderConfig
from harness.loading.data.image_folder.reading import ImageReader
from harness.loading.media.view import corners_in_graph, per_sample, resize_within
from harness.loading.plan import Chunk, Ids
from harness.loading.workload import READER, Block, DaliGraph, DaliGraphs, DaliStage, Tensors
from harness.storage.containers.path import ContainerPath
from harness.storage.s3_client import Access, client_for
from harness.storage.s3_path import S3Path
from harness.system import usage
from harness.system.notes import Notes

if TYPE_CHECKING:
    import torch

_first_environment: dict[str, str | None] = {}  # the variables that DALI reads once in a process


def why_not_dali(reader: ImageReader, sharded: bool) -> str | None:
    """Return the reason why DALI's reader is not to fetch these files, or None if it is.

    `sharded` says that DALI's reader chooses the order, so that no other can take its place.
    """
    names = reader.index["name"]
    root = reader.root
    if reader.config.reads_copy:
        return f"DALI has no reader for data.layout={reader.config.layout}"
    if isinstance(root, ContainerPath):
        return "DALI's file reader can't read the members of tar, zip or Parquet files"
    if reader.config.transform:
        return "data.transform runs in the workers, after they have decoded"
    if reader.config.dali_reader == "external":
        return "data.dali_reader=external asks for our storage layer"
    if reader.config.dali_reader == "auto" and isinstance(root, S3Path) and not sharded:
        # To follow a plan, DALI's reader asks for each object's size in turn.
        return "our storage layer is faster, and so the default on S3"
    try:
        names = names.cast(pa.string())
        str(root).encode()
    except (pa.ArrowInvalid, UnicodeError):
        return "some file names are not UTF-8, which DALI's reader needs"
    if not isinstance(root, S3Path):
        return None
    if set(root.key) & set("#?") or pc.any(pc.match_substring_regex(names, "[#?]")).as_py():
        return "DALI's reader can't fetch keys with # or ?"
    return _why_not_this_endpoint(root.access)


def _why_not_this_endpoint(access: Access) -> str | None:
    """Return the AWS setting that boto3 follows and DALI would get wrong, if there is one."""
    endpoint = client_for(access).meta.endpoint_url
    variable = os.environ.get("AWS_ENDPOINT_URL")
    host = urlparse(endpoint).hostname or ""
    if access.anonymous:
        return "DALI's reader can't be told to read S3 without keys"
    if access.requester_pays:
        return "DALI's reader can't be told to pay for its requests"
    if variable != _first_environment.setdefault("AWS_ENDPOINT_URL", variable):
        return "DALI's reader keeps the first AWS_ENDPOINT_URL that this process had"
    if not variable and host.endswith((".amazonaws.com", ".amazonaws.com.cn")):
        return None
    if variable != endpoint:
        return "DALI's reader takes its endpoint from AWS_ENDPOINT_URL alone"
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return f"DALI's reader would look for the bucket at BUCKET.{host} (it needs an IP address)"
    return None


def _decode_and_resize(
    encoded: Any, view: Any, config: ImageFolderConfig, device: str, upto: str
) -> Any:
    """Call DALI's operators on encoded images, as far as the stage `upto`.

    `view` is a graph node with the fields of each image's `View`, or None to stretch it.
    """
    from nvidia.dali import fn

    if upto == "read":
        return encoded
    image = fn.decoders.image(encoded, device="mixed" if device == "gpu" else "cpu")
    if upto == "decode":
        return image
    if view is None:
        return fn.resize(image, size=[config.size, config.size], antialias=True)
    region = corners_in_graph(view, fn.peek_image_shape(encoded), config.fit != "stretch")
    return resize_within(image, region, config.size)


def _decoder_name(device: str) -> str:
    return "nvjpeg" if device == "gpu" else "dali"


class ImageGraphs(DaliGraphs):
    """Builds DALI graphs that read the files, and output pixels or bytes, and sample ids.

    DALI can be trusted only with `plain` images. In place of any other it reads a plain stand-in,
    which `block` then replaces with what the Python reader gives.
    """

    reader_name = "readers.file"

    def __init__(self, reader: ImageReader, plain: NDArray[np.bool_], device: str) -> None:
        self._reader = reader
        self._plain = plain
        self._device = device
        self._stand_in = int(plain.argmax())
        root = reader.root
        decodes = reader.config.decode
        self.stages = ("read", "decode", "transform") if decodes else ("read",)
        self.ragged = not decodes
        # Its reader has as many requests in flight as the pipeline has threads.
        self.least_threads = root.access.concurrency if isinstance(root, S3Path) else 1
        details = {
            "decoder": _decoder_name(device) if decodes else "nothing",
            "dali_reader": self.reader_name,
            "dali_stages": "read, decode, resize" if decodes else "read",
        }
        self.notes = Notes(details)
        odd = int((~plain).sum())
        if odd:
            self.notes.warnings.append(
                f"{odd:,} of {len(plain):,} images, such as {reader.path(int(plain.argmin()))}, "
                "are not whole RGB or grey JPEG or PNG files, so our reader takes them."
            )

    def planned(
        self, chunks: Sequence[Ids], scratch: Path, upto: str | None = None, epoch: int = 0
    ) -> DaliGraph:
        # DALI's threads then look at the files, and not `build`, which holds the GIL.
        options = {"lazy_init": True}
        return self._graph(np.concatenate(chunks), options, upto or self.stages[-1], epoch)

    def sharded(self, reader_options: dict[str, Any]) -> DaliGraph:
        return self._graph(np.arange(len(self._plain)), reader_options, self.stages[-1])

    def _graph(self, ids: Ids, options: dict[str, Any], upto: str, epoch: int = 0) -> DaliGraph:
        config = self._reader.config
        root = str(self._reader.root).rstrip("/")
        names = self._reader.index["name"].take(np.where(self._plain[ids], ids, self._stand_in))

        def define() -> tuple[Any, ...]:
            from nvidia.dali import fn

            encoded, numbers = fn.readers.file(
                name=READER,
                files=[f"{root}/{os.fsdecode(name)}" for name in names.to_pylist()],
                labels=ids.tolist(),
                read_ahead=config.read_ahead,
                dont_use_mmap=config.dont_use_mmap,
                prefetch_queue_depth=config.prefetch_queue_depth,
                **options,
            )
            view = None
            if config.changes_view and upto == "transform":
                view = per_sample(config.views(ids, self._reader.seed, epoch))
            return _decode_and_resize(encoded, view, config, self._device, upto), numbers

        return DaliGraph(define, len(ids))

    def block(self, outputs: Sequence[Any], epoch: int = 0) -> Block:
        contents = list(outputs[0])
        ids = outputs[1].numpy().ravel().astype(np.int64)
        field = self._reader.content_field
        failures = {}
        stand_in_rows = np.flatnonzero(~self._plain[ids])
        if len(stand_in_rows):
            reread = self.reread(np.unique(ids[stand_in_rows]), contents[0].device, epoch)
            samples = dict(reread.samples())
            failures = reread.failures
            for row in stand_in_rows.tolist():
                if int(ids[row]) in samples:
                    contents[row] = samples[int(ids[row])][field]
        usage.count("read_by_dali", len(ids) - len(stand_in_rows))
        facts = list(map(self._reader.facts, ids.tolist()))
        return Block(ids, {field: contents, "facts": facts}, {}, failures)

    def reread(self, ids: Ids, device: torch.device, epoch: int = 0) -> Block:
        import torch

        block = self._reader.read(Chunk(ids, None, epoch))
        field = self._reader.content_field
        if field in block.arrays:
            block.arrays[field] = torch.from_numpy(block.arrays[field]).to(device)
        return block


class DecodeStage(DaliStage):
    """Runs DALI's decoder on bytes that our storage layer has fetched."""

    def __init__(self, reader: ImageReader, device: str) -> None:
        self.reader = replace(reader, leaves_to_dali=True)
        self._config = reader.config
        self._device = device
        stages = "decode and resize JPEG and PNG images; our storage layer reads"
        self.notes = Notes({"decoder": _decoder_name(device), "dali_stages": stages})

    def define(self, upto: str = "transform") -> tuple[Any, ...]:
        from nvidia.dali import fn, types

        encoded = fn.external_source(name="encoded", dtype=types.UINT8, ndim=1)
        view = None
        if self._config.changes_view:
            view = fn.external_source(name="view", dtype=types.FLOAT, ndim=1)
        image = _decode_and_resize(encoded, view, self._config, self._device, upto)
        return (image,) if view is None else (image, view)  # DALI refuses an input that is unused

    def items(self, sample: Tensors) -> list[dict[str, Any]]:
        view = {"view": sample["view"].numpy()} if self._config.changes_view else {}
        return [{"encoded": sample["bytes"].numpy(), **view}] if len(sample["bytes"]) else []

    def finish(self, sample: Tensors, outputs: Sequence[Sequence[torch.Tensor]]) -> Tensors:
        return {
            "facts": sample["facts"],
            "image": outputs[0][0].clone() if outputs else sample["image"],
        }
