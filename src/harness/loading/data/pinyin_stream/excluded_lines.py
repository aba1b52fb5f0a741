"""Find the documents that the `FILE line N` entries of `data.exclude` name.

A piece does not know its line numbers, which takes counting from the start of its file. So the
lines are looked up once, and their positions are cached.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache

import pyarrow as pa

from harness.loading.data.pinyin_stream.corpus import Corpus, CorpusReader
from harness.loading.workload import IndexContext
from harness.storage.cache import digest
from harness.storage.tables import cached_table
from harness.system.errors import InputError
from harness.system.progress import tracked

_SCHEMA = pa.schema({"piece": pa.int64(), "position": pa.int64()})


def excluded_documents(
    corpus: Corpus, index_version: str, context: IndexContext
) -> dict[int, list[int]]:
    """Return, by piece, the positions of the excluded lines that hold text and are not bad."""
    if not corpus.config.exclude:
        return {}
    lines_of = cache(lambda path: sorted(corpus.config.excluded().parts_of(path, "line", None)))
    paths = [corpus.path(source) for source in range(len(corpus.sources))]
    wanted = {source: lines_of(path) for source, path in enumerate(paths) if lines_of(path)}
    if not wanted:
        return {}

    def build() -> Iterator[pa.RecordBatch]:
        reader = CorpusReader(corpus)
        for source in tracked(iter(wanted), len(wanted), "Finding lines", context.progress):
            try:
                found = list(reader.find_lines(source, wanted[source]))
            except (OSError, EOFError) as error:
                raise InputError(
                    f"Can't find the excluded lines of {paths[source]} ({error}). Make the file "
                    "readable, or exclude all of it."
                ) from None
            rows = [{"piece": piece, "position": position} for piece, position in found]
            yield pa.RecordBatch.from_pylist(rows, _SCHEMA)

    settings = corpus.config.text_field, corpus.config.encoding
    name = digest(paths, settings, wanted)
    entry = context.cache_dir / "pinyin_stream" / f"excluded-v1-{name}.arrow"
    positions = defaultdict(list)
    for row in cached_table(entry, _SCHEMA, lambda: index_version, build, context).to_pylist():
        positions[row["piece"]].append(row["position"])
    return dict(positions)
