"""The pinyin_stream workload, which joins the other modules of this package.

`files` tells which files are data, `index` describes them, and `corpus` divides them into pieces.
A worker reads a piece's documents (`lines`), and `batch` cuts them into typed spans, with readings
and token ids from `vocabulary`. It then gathers the samples of those spans into batches.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from harness.loading.data.pinyin_stream import hub
from harness.loading.data.pinyin_stream.batch import (
    SamplePool,
    Spans,
    cut_spans,
    encode,
    join_parts,
)
from harness.loading.data.pinyin_stream.config import PinyinConfig
from harness.loading.data.pinyin_stream.corpus import (
    Corpus,
    CorpusReader,
    Documents,
    excluded_documents,
)
from harness.loading.data.pinyin_stream.index import index_corpus
from harness.loading.data.pinyin_stream.vocabulary import load_vocabulary, readable
from harness.loading.plan import PLACE_BITS, Catalog, Chunk, Stream
from harness.loading.workload import Block, Counters, IndexContext, Pool, StreamWorkload, Tensors
from harness.storage.cache import digest
from harness.storage.tables import table_version
from harness.system import usage
from harness.system.errors import InputError
from harness.system.notes import Notes

if TYPE_CHECKING:
    import torch

_SAMPLE_BYTES = 64  # in a block and in a pool; a row of a batch takes forty times that
_MAX_SEARCHED_PIECES = 2048  # for any Chinese text at all
_MAX_DESCRIBED_PIECES = 256  # that `describe` remembers


class PinyinStream(StreamWorkload):
    """A Chinese corpus as a stream of input-method samples. A chunk is one piece of the corpus."""

    decoder = "pypinyin"
    main_stage = "transform"
    fields: tuple[str, ...] = ("tokens", "samples")
    host_fields = fields
    growth = 40

    def __init__(self, config: PinyinConfig, context: IndexContext) -> None:
        self.config = config
        self._seed = context.seed
        index = index_corpus(config, context)
        included = config.excluded().drop_files(index)
        bad = included.filter(included["error"].is_valid()).to_pylist()
        self.skipped = config.tolerate({os.fsdecode(row["path"]): row["error"] for row in bad})
        self.corpus = Corpus(
            included.filter(included["error"].is_null()), config, context.cache_dir
        )
        self._excluded = excluded_documents(self.corpus, table_version(index), context)
        self._vocabulary = load_vocabulary(config.vocabulary, context)
        # By process id, since forked workers must not share a file's position.
        self._readers: dict[int, CorpusReader] = {}
        self._cached_piece: Callable[[int, int], tuple[Spans, int]] | None = None
        if context.refresh:
            self._require_chinese()

        corpus = self.corpus
        file_sizes = self._file_sizes()
        pieces = int(corpus.bounds[-1])
        piece_samples = corpus.piece_bytes // 3  # a Chinese character takes 3 bytes in UTF-8
        stream = Stream(corpus.bounds, corpus.forward_only, piece_samples, config.max_samples)
        self.catalog = Catalog(pieces, _SAMPLE_BYTES, self._fingerprint(), stream=stream)
        self.data_bytes = sum(file_sizes)
        details = {
            "files": len(file_sizes),
            "available": f"{index['files'][0].as_py():,} files",
            "available_count": index["files"][0].as_py(),
            "data_bytes": self.data_bytes,
            "sample_unit": "samples",
            "pieces": pieces,
            "vocabulary_size": self._vocabulary.size,
        }
        self.notes = Notes(details)
        if config.max_samples and config.max_samples > 2 * pieces * piece_samples:
            self.notes.warnings.append(
                f"data.max_samples={config.max_samples} is likely far more than the corpus holds. "
                "A lone rank then stops before len(loader), and several ranks repeat samples up to "
                "it. Lower it, or leave it out."
            )

    def __getstate__(self) -> dict[str, Any]:
        """Pickle without the open files."""
        return vars(self) | {"_readers": {}, "_cached_piece": None}

    def _file_sizes(self) -> list[int]:
        """Return each file's size. A Parquet file counts once, and not for each row group."""
        paths, sizes = (self.corpus.sources[key].to_pylist() for key in ("path", "size"))
        return list(dict(zip(paths, sizes, strict=True)).values())

    def _sampling(self) -> tuple[object, ...]:
        """Return the settings that decide which samples a document gives."""
        return self.config.text_field, self.config.odds, self._vocabulary.ids[readable()].tobytes()

    def _fingerprint(self) -> str:
        contents = self.corpus.sources.select(["content", "encoding", "is_json"]).to_pydict()
        return digest(contents, self.corpus.bounds.tobytes(), self._excluded, self._sampling())

    def v1_fingerprints(self) -> Collection[str]:
        if self._excluded:
            return []  # such a state counts the samples of the excluded lines too
        names = self.corpus.sources["name"].to_pylist()
        return [digest((names, self._file_sizes(), self.corpus.bounds.tobytes()), self._sampling())]

    def _documents(self, reader: CorpusReader, piece: int) -> Documents:
        """Return a piece's documents, in which the excluded lines are empty and not bad."""
        texts, flaws = reader.documents(piece)
        left_out = set(self._excluded.get(piece, ()))
        excluded = self.config.excluded()
        return Documents(
            ["" if position in left_out else text for position, text in enumerate(texts)],
            {name: why for name, why in flaws.items() if not excluded.has_line(name)},
        )

    def _require_chinese(self) -> None:
        """Raise unless there is Chinese text in the first pieces of some source."""
        bounds = self.corpus.bounds
        reader = CorpusReader(self.corpus)
        step = math.ceil(len(bounds) / _MAX_SEARCHED_PIECES)
        sources = range(0, len(bounds) - 1, step)
        searched = 0
        flaws = dict(self.skipped)
        for source in sources:
            pieces = range(bounds[source], bounds[source + 1])
            for piece in pieces[: _MAX_SEARCHED_PIECES // len(sources)]:
                documents = self._documents(reader, piece)
                searched += 1
                if len(self._spans(documents.texts, epoch=0).starts):
                    return
                flaws |= self.config.tolerate(documents.flaws)
        extent = "" if searched == bounds[-1] else "the start of any file of "
        first_flaw = ""
        if flaws:
            name, why = next(iter(flaws.items()))
            first_flaw = f" ({name}: {why})"
        raise InputError(
            f"There is no Chinese text in {extent}{self.config.path}{first_flaw}. "
            "Check data.path, data.text_field and data.encoding."
        )

    def _spans(self, texts: list[str], epoch: int) -> Spans:
        return cut_spans(texts, self.config.odds, self._seed, epoch)

    def read(self, chunk: Chunk) -> Block:
        piece = int(chunk.ids[0])
        reader = self._readers.setdefault(os.getpid(), CorpusReader(self.corpus))
        with usage.stage("decode"):
            documents = self._documents(reader, piece)
        arrays = encode(self._spans(documents.texts, chunk.epoch), self._vocabulary)
        return Block.ragged({piece: arrays}, {})._replace(flaws=documents.flaws)

    def pool(self, blocks: Sequence[Block]) -> Pool:
        return SamplePool(blocks, self._vocabulary)

    def join(
        self, parts: Sequence[dict[str, Any]], size: int, device: torch.device
    ) -> tuple[Tensors, Counters]:
        import torch  # not at the top: indexing should not wait for it

        arrays = join_parts(parts, size)
        characters = int((arrays["labels"] > 0).sum())
        ends = int((arrays["labels"] == 0).sum())
        batch = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
        return batch, {"cost": characters + ends, "characters": characters, "input_ends": ends}

    def source(self, id_: int) -> str:
        """Return the path of a piece's file. A chunk's id is that of a piece, not a sample."""
        source, _ = self.corpus.locate(id_)
        return self.corpus.path(source)

    def describe(self, sample_id: int, epoch: int = 0) -> dict[str, Any]:
        """Return where a sample of this epoch came from, its span, and how that was typed."""
        piece, sample = divmod(sample_id, 1 << PLACE_BITS)
        if not 0 <= piece < self.catalog.size:
            raise InputError(f"{sample_id} is no sample: -1 is padding, and ids come from batches.")
        spans, first_line = self._piece(piece, epoch)
        sample_ends = np.cumsum(spans.lengths + 1)
        span = int(np.searchsorted(sample_ends, sample, side="right"))
        if span == len(sample_ends):
            raise InputError(f"{sample_id} is no sample of epoch {epoch}: ids hold for one epoch.")
        start = int(spans.starts[span])
        length = int(spans.lengths[span])
        document = int(spans.documents[span])
        first_sample = int(sample_ends[span]) - length - 1
        first_character = first_sample - span  # a span has one more sample than characters
        syllables = spans.syllables[first_character : first_character + length]
        typed_start = int(spans.typed_lengths[:span].sum())
        typed = spans.typed[typed_start : typed_start + spans.typed_lengths[span]]
        return {
            "path": self.source(piece),
            "line": first_line + document,
            "offset": start - int(spans.document_starts[document]),
            "span": "".join(map(chr, spans.text[start : start + length])),
            "syllables": [letters.tobytes().rstrip(b"\0").decode() for letters in syllables],
            "typed": typed.tobytes().decode(),
            "chosen": sample - first_sample,
        }

    def _piece(self, piece: int, epoch: int) -> tuple[Spans, int]:
        """Return a piece's spans and the number of its first line, remembering recent pieces."""
        if self._cached_piece is None:
            reader = CorpusReader(self.corpus)

            def read_piece(piece: int, epoch: int) -> tuple[Spans, int]:
                texts = self._documents(reader, piece).texts
                return self._spans(texts, epoch), reader.first_line(piece)

            self._cached_piece = lru_cache(_MAX_DESCRIBED_PIECES)(read_piece)
        return self._cached_piece(piece, epoch)

    def files(self) -> list[Any]:
        """Return the files that are read, apart from those on the hub."""
        kinds = self.corpus.sources["kind"].to_pylist()
        kind_by_location = {self.corpus.location(n): kind for n, kind in enumerate(kinds)}
        files = []
        for location, kind in kind_by_location.items():
            if kind == "saved":
                files += location.glob("*.arrow")
            elif not isinstance(location, hub.HubFile):
                files.append(location)
        return files
