"""Images through DALI's own file reader and decoder. One graph serves the CPU and the GPU."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.loading.data.image_folder.reading import ImageReader
from harness.loading.plan import Chunk, Ids
from harness.loading.workload import READER, Block, DaliGraph, DaliGraphs, DaliStage, Tensors
from harness.storage.s3_path import S3Path
from harness.storage.s3_settings import why_only_boto
from harness.system import usage
from harness.system.notes import Notes

if TYPE_CHECKING:
    import torch


def why_not_dali(reader: ImageReader) -> str | None:
    """Why DALI's reader can't fetch these files."""
    names, root = reader.index["name"], reader.root
    if reader.config.dali_reader == "external":
        return "data.dali_reader=external asks for our storage layer"
    try:
        names = names.cast(pa.string())
        str(root).encode()
    except (pa.ArrowInvalid, UnicodeError):
        return "some file names are not UTF-8, which DALI's reader needs"
    if not isinstance(root, S3Path):
        return None
    if set(root.key) & set("#?") or pc.any(pc.match_substring_regex(names, "[#?]")).as_py():
        return "DALI's reader can't fetch keys with # or ?"
    return why_only_boto(root.access)


def _pixels(encoded: Any, size: int, device: str, upto: str) -> Any:
    from nvidia.dali import fn

    if upto == "read":
        return encoded
    image = fn.decoders.image(encoded, device="mixed" if device == "gpu" else "cpu")
    return image if upto == "decode" else fn.resize(image, size=[size, size], antialias=True)


def _decoder(device: str) -> str:
    return "nvjpeg" if device == "gpu" else "dali"


class ImageGraphs(DaliGraphs):
    """Each graph gives pixels or bytes, and ids.

    DALI reads a sound image in place of each that it can't be trusted with, and we replace that.
    """

    def __init__(self, reader: ImageReader, plain: np.ndarray[Any, Any], device: str) -> None:
        self._reader, self._plain, self._device = reader, plain, device
        self._stand_in, root = int(plain.argmax()), reader.root
        decodes = reader.config.decode
        self.stages = ("read", "decode", "transform") if decodes else ("read",)
        self.ragged = not decodes
        # Its reader has as many requests in flight as the pipeline has threads.
        self.least_threads = root.access.concurrency if isinstance(root, S3Path) else 1
        details = {
            "decoder": _decoder(device) if decodes else "nothing",
            "dali_reader": "readers.file",
            "dali_stages": "read, decode, resize" if decodes else "read",
        }
        self.notes = Notes(details)
        if odd := int((~plain).sum()):
            self.notes.warnings.append(
                f"{odd:,} of {len(plain):,} images, such as {reader.path(int(plain.argmin()))}, "
                "are not whole RGB or grey JPEG or PNG files, so our reader takes them."
            )

    def planned(self, runs: Sequence[Ids], scratch: Path, upto: str | None = None) -> DaliGraph:
        return self._graph(np.concatenate(runs), {}, upto or self.stages[-1])

    def sharded(self, reader_options: dict[str, Any]) -> DaliGraph:
        return self._graph(np.arange(len(self._plain)), reader_options, self.stages[-1])

    def _graph(self, ids: Ids, options: dict[str, Any], upto: str) -> DaliGraph:
        config, root = self._reader.config, str(self._reader.root).rstrip("/")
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
            return _pixels(encoded, config.size, self._device, upto), numbers

        return DaliGraph(define, len(ids))

    def block(self, outputs: Sequence[Any]) -> Block:
        ids, contents = outputs[1].cpu().numpy().ravel().astype(np.int64), list(outputs[0])
        field, failures = self._reader.fields[-1], {}
        if len(odd := np.flatnonzero(~self._plain[ids])):
            ours = self.reread(np.unique(ids[odd]), contents[0].device)
            samples, failures = dict(ours.samples()), ours.failures
            for row in odd.tolist():
                if int(ids[row]) in samples:
                    contents[row] = samples[int(ids[row])][field]
        usage.count("read_by_dali", len(ids) - len(odd))
        facts = list(map(self._reader.facts, ids.tolist()))
        return Block(ids, {field: contents, "facts": facts}, {}, failures)

    def reread(self, ids: Ids, device: torch.device) -> Block:
        import torch

        block, field = self._reader.read(Chunk(ids)), self._reader.fields[-1]
        if field in block.arrays:
            block.arrays[field] = torch.from_numpy(block.arrays[field]).to(device)
        return block


class DecodeStage(DaliStage):
    """DALI's decoder, on bytes that our storage layer has fetched."""

    def __init__(self, reader: ImageReader, device: str) -> None:
        self.reader = replace(reader, defers=True)
        self._size, self._device = reader.config.size, device
        stages = "decode and resize JPEG and PNG images; our storage layer reads"
        self.notes = Notes({"decoder": _decoder(device), "dali_stages": stages})

    def define(self, upto: str = "transform") -> tuple[Any, ...]:
        from nvidia.dali import fn, types

        encoded = fn.external_source(name="encoded", dtype=types.UINT8, ndim=1)
        return (_pixels(encoded, self._size, self._device, upto),)

    def items(self, sample: Tensors) -> list[dict[str, Any]]:
        return [{"encoded": sample["bytes"].numpy()}] if len(sample["bytes"]) else []

    def finish(self, sample: Tensors, outputs: Sequence[Sequence[torch.Tensor]]) -> Tensors:
        return {
            "facts": sample["facts"],
            "image": outputs[0][0].clone() if outputs else sample["image"],
        }
