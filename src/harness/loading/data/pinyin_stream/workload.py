"""A Chinese corpus as a stream of input-method samples."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from harness.loading.data.pinyin_stream import hub
from harness.loading.data.pinyin_stream.batch import SamplePool, encode, join_parts
from harness.loading.data.pinyin_stream.config import PinyinConfig
from harness.loading.data.pinyin_stream.corpus import Corpus, CorpusReader
from harness.loading.data.pinyin_stream.index import index_corpus
from harness.loading.data.pinyin_stream.readings import readable
from harness.loading.data.pinyin_stream.spans import Spans, cut_spans
from harness.loading.data.pinyin_stream.vocabulary import load_vocabulary
from harness.loading.plan import PLACE_BITS, Catalog, Chunk, Stream
from harness.loading.workload import Block, Counters, IndexContext, Pool, StreamWorkload, Tensors
from harness.storage.cache import digest
from harness.system import usage
from harness.system.errors import InputError
from harness.system.notes import Notes

if TYPE_CHECKING:
    import torch

_SAMPLE_BYTES = 64  # in a block and in a pool; a row of a batch takes forty times that
_SEARCHED_PIECES = 2048
_DESCRIBED_PIECES = 256


class PinyinStream(StreamWorkload):
    decoder = "pypinyin"
    main_stage = "transform"
    fields: tuple[str, ...] = ("tokens", "samples")
    host_fields = fields
    growth = 40

    def __init__(self, config: PinyinConfig, context: IndexContext) -> None:
        self.config, self._seed = config, context.seed
        index = index_corpus(config, context)
        self._excluded = config.excluded()
        names = zip(
            *(map(os.fsdecode, index[key].to_pylist()) for key in ("path", "name")), strict=True
        )
        wanted = index.filter(pa.array([self._excluded.isdisjoint(own) for own in names]))
        bad = wanted.filter(wanted["error"].is_valid()).to_pylist()
        self.skipped = config.tolerate({os.fsdecode(row["path"]): row["error"] for row in bad})
        self.corpus = corpus = Corpus(wanted.filter(wanted["error"].is_null()), config)
        self._vocabulary = load_vocabulary(config.vocabulary, context)
        self._readers: dict[int, CorpusReader] = {}  # by process: none may share a file's position
        self._described: Callable[[int, int], tuple[Spans, int]] | None = None
        if context.refresh:
            self._require_chinese()

        files = dict(
            zip(*(corpus.sources[key].to_pylist() for key in ("path", "size")), strict=True)
        )
        contents = corpus.sources["name"].to_pylist(), list(files.values()), corpus.bounds.tobytes()
        characters = np.flatnonzero(readable())
        settings = config.text_field, config.odds, self._vocabulary.ids[characters].tobytes()
        stream = Stream(
            corpus.bounds, corpus.forward_only, corpus.piece_bytes // 3, config.max_samples
        )
        self.catalog = Catalog(
            int(corpus.bounds[-1]), _SAMPLE_BYTES, digest(contents, settings), stream=stream
        )
        details = {
            "files": len(files),
            "available": f"{index['files'][0].as_py():,} files",
            "data_bytes": sum(files.values()),
            "sample_unit": "samples",
            "pieces": self.catalog.size,
            "vocabulary_size": self._vocabulary.size,
        }
        self.notes = Notes(details)
        if (config.max_samples or 0) > 2 * self.catalog.size * stream.piece_samples:
            self.notes.warnings.append(
                f"data.max_samples={config.max_samples} is likely far more than the corpus holds. "
                "A lone rank then stops before len(loader), and several ranks pad up to it."
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_readers": {}, "_described": None}

    def _require_chinese(self) -> None:
        """From the start of each source in turn, until some is found."""
        bounds, reader = self.corpus.bounds, CorpusReader(self.corpus)
        sources = range(0, len(bounds) - 1, -(-len(bounds) // _SEARCHED_PIECES))
        searched, flaws = 0, dict(self.skipped)
        for source in sources:
            for piece in range(bounds[source], bounds[source + 1])[
                : _SEARCHED_PIECES // len(sources)
            ]:
                documents, searched = reader.documents(piece), searched + 1
                if len(self._spans(documents.texts, 0).starts):
                    return
                flaws |= self.config.tolerate(self._unexcused(documents.flaws))
        extent = "" if searched == bounds[-1] else "the start of any file of "
        trouble = " ({}: {})".format(*next(iter(flaws.items()))) if flaws else ""
        raise InputError(
            f"There is no Chinese text in {extent}{self.config.path}{trouble}. "
            "Check data.path, data.text_field and data.encoding."
        )

    def _unexcused(self, flaws: dict[str, str]) -> dict[str, str]:
        return {place: why for place, why in flaws.items() if place not in self._excluded}

    def _spans(self, texts: list[str], epoch: int) -> Spans:
        return cut_spans(texts, self.config.odds, self._seed, epoch)

    def read(self, run: Chunk) -> Block:
        piece = int(run.ids[0])
        reader = self._readers.setdefault(os.getpid(), CorpusReader(self.corpus))
        with usage.stage("decode"):
            documents = reader.documents(piece)
        arrays = encode(self._spans(documents.texts, run.epoch), self._vocabulary)
        return Block.ragged({piece: arrays}, {})._replace(flaws=self._unexcused(documents.flaws))

    def pool(self, blocks: Sequence[Block]) -> Pool:
        return SamplePool(blocks, self._vocabulary)

    def join(
        self, parts: Sequence[dict[str, Any]], size: int, device: torch.device
    ) -> tuple[Tensors, Counters]:
        import torch  # not at the top: indexing should not wait for it

        arrays = join_parts(parts, size)
        characters, ends = (int(n.sum()) for n in (arrays["labels"] > 0, arrays["labels"] == 0))
        batch = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
        return batch, {"cost": characters + ends, "characters": characters, "input_ends": ends}

    def source(self, id_: int) -> str:
        return self.corpus.path(self.corpus.locate(id_)[0])

    def describe(self, sample_id: int, epoch: int = 0) -> dict[str, Any]:
        piece, place = divmod(sample_id, 1 << PLACE_BITS)
        if not 0 <= piece < self.catalog.size:
            raise InputError(f"{sample_id} is no sample: -1 is padding, and ids come from batches.")
        spans, first_line = self._piece(piece, epoch)
        sample_ends = np.cumsum(spans.lengths + 1)
        if (span := int(np.searchsorted(sample_ends, place, side="right"))) == len(sample_ends):
            raise InputError(f"{sample_id} is no sample of epoch {epoch}: ids hold for one epoch.")
        start, length, document = (
            int(a[span]) for a in (spans.starts, spans.lengths, spans.documents)
        )
        characters_before = int(sample_ends[span]) - span - 1 - length
        syllables = spans.syllables[characters_before : characters_before + length]
        typed_end = int(spans.typed_lengths[: span + 1].sum())
        return {
            "path": self.source(piece),
            "line": first_line + document,
            "offset": start - int(spans.document_starts[document]),
            "span": "".join(map(chr, spans.text[start : start + length])),
            "syllables": [own.tobytes().rstrip(b"\0").decode() for own in syllables],
            "typed": spans.typed[typed_end - spans.typed_lengths[span] : typed_end]
            .tobytes()
            .decode(),
            "chosen": place - characters_before - span,
        }

    def _piece(self, piece: int, epoch: int) -> tuple[Spans, int]:
        if self._described is None:
            reader = CorpusReader(self.corpus)

            @lru_cache(_DESCRIBED_PIECES)
            def described(piece: int, epoch: int) -> tuple[Spans, int]:
                return self._spans(reader.documents(piece).texts, epoch), reader.first_line(piece)

            self._described = described
        return self._described(piece, epoch)

    def files(self) -> list[Any]:
        locations = map(self.corpus.location, range(len(self.corpus.sources)))
        own = [path for path in dict.fromkeys(locations) if not isinstance(path, hub.HubFile)]
        is_saved = "saved" in self.corpus.sources["kind"].to_pylist()
        return [
            f
            for path in own
            for f in (path.glob("*.arrow") if is_saved and path.is_dir() else [path])
        ]
