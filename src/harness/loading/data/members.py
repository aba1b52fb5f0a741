"""The videos or images in tar, zip and Parquet shards: which of them to use, and their labels.

There may be ten million, so they stay in Arrow and NumPy arrays. Only a label list or an exclude
list turns their names into Python strings.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from harness.loading.data.config import VisualConfig
from harness.loading.data.indexing import name_list, take_rows
from harness.loading.data.label_list import SPLIT_WORDS
from harness.loading.data.label_text import is_number
from harness.loading.data.labels import Labels, LabelSource, StoredLabels
from harness.loading.plan import Ids, Integers
from harness.loading.shuffle import subset
from harness.storage.containers.path import ContainerPath
from harness.storage.location import file_key
from harness.system.errors import InputError

_SLICE = 1 << 19  # names that are handled at once
_MOST_SORTED = 2_000_000  # sorting more names would take seconds


class Members:
    """The members that `data.labels`, `data.limit` and `data.exclude` leave, in stored order.

    `files` has each one's `name` under `root`, `size`, `mtime`, and `row` in the shards' index.
    `bad` holds the damaged shards and the members that are missing or lack a label, by full path.
    """

    def __init__(
        self, root: ContainerPath, config: VisualConfig, extensions: Collection[str], seed: int
    ) -> None:
        self.root, self._config, self._index = root, config, root.index
        index = root.index
        # Damage that hides members, unlike a single member that is bad.
        self._lost = [name for name in index.bad if not name.lower().endswith(tuple(extensions))]
        self._list_names = index.inner_names  # what a label list calls the members
        self._source, rows = self._choose(extensions, seed)
        self.share_kept = self._source.share_kept(len(index))
        bad = dict(index.bad)
        self._stored: StoredLabels | None = None
        if self._uses_stored_labels():
            self._codes, texts = _encode(index.labels)
            self._stored = self._source.number_stored(texts, index.class_names)
            codes = self._codes[rows]
            unusable = np.isin(codes, list(self._stored.bad))
            for row, code in zip(rows[unusable].tolist(), codes[unusable].tolist(), strict=True):
                bad[index[row]] = self._stored.bad[code]
            rows = rows[~unusable] if unusable.any() else rows
        excluded = config.excluded().files_among(bad, root) if bad else set()
        self.bad = {str(root / name): bad[name] for name in bad if name not in excluded}
        if self._source.chosen is not None:
            self.bad |= self._source.absent(pa.table({"name": take_rows(self._list_names, rows)}))
        columns = {"name": index.names, "size": index.sizes, "mtime": index.mtimes}
        files = pa.table({key: take_rows(values, rows) for key, values in columns.items()})
        self.files = config.excluded().drop_files(files.append_column("row", [rows]), root)

    def _choose(self, extensions: Collection[str], seed: int) -> tuple[LabelSource, Ids]:
        """Read the label list, if there is one, and return the rows that it or the limit picks."""
        config, index = self._config, self._index
        errors = []
        for names in self._spellings():
            try:
                source = LabelSource(config, self.root, extensions, seed, partial(name_list, names))
                if source.chosen is None:
                    return source, self._limited(seed)
                keys = list(map(file_key, name_list(names)))
                rows = np.flatnonzero([key in source.chosen for key in keys])
                source.absent(pa.table({"name": names.take(rows)}))  # raises if all are
            except InputError as error:
                errors.append(error)
                continue
            first_rows: dict[str, int] = {}
            for row in rows.tolist():
                if (first := first_rows.setdefault(keys[row], row)) != row:
                    raise InputError(
                        f"{config.labels} names {keys[row]}, which may be {index[first]} or "
                        f"{index[row]}. Start each of its paths with the shard's name."
                    )
            self._list_names = names
            return source, rows
        raise errors[0]

    def _spellings(self) -> Iterator[pa.ChunkedArray]:
        """Yield the members' names from inside their shards, with the shards, and a level down."""
        yield self._index.inner_names
        yield self._index.names
        yield pc.replace_substring_regex(self._index.inner_names, "^[^/]*/", "", max_replacements=1)

    def _limited(self, seed: int) -> Ids:
        count, limit = len(self._index), self._config.limit
        rows = subset(count, limit, seed)
        if len(rows) < count <= _MOST_SORTED:
            # A folder's files are counted in sorted order, so this picks the same samples.
            return np.sort(pc.sort_indices(self._index.inner_names).to_numpy()[rows]).astype(int)
        return rows

    def _uses_stored_labels(self) -> bool:
        """Say whether the shards hold labels, and no others are wanted."""
        config, index = self._config, self._index
        choice = (config.labels or "").lower()
        if choice == "none" or self._source.has_listed_labels:
            return False
        if index.labels.null_count < len(index):
            wants_folders = choice == "folders" and config.label_field is None
            return not (wants_folders and _has_folders(index.inner_names))
        if config.label_field is not None:
            raise InputError(
                f"data.label_field={config.label_field}: no .json member or row in {config.path} "
                "has a value for it. Check its spelling, or pass data.labels=none."
            )
        return False

    @property
    def has_stored_labels(self) -> bool:
        return self._stored is not None

    def label(self, files: pa.Table) -> Labels:
        """Return the labels of `self.files`, or of any table that has some of its `row`s."""
        rows, source = files["row"].to_numpy(), self._source
        if (self._config.labels or "").lower() == "none":
            labels = Labels(np.zeros(len(rows), np.int64), [], [], renumbered=False)
        elif source.has_listed_labels:
            labels = source.label(pa.table({"name": take_rows(self._list_names, rows)}), [])
        elif self._stored:
            labels = self._stored.labels
            labels = labels._replace(numbers=labels.numbers[self._codes[rows]])
        else:
            labels = self._label_by_folder(rows)
        doubts = [
            *self._mixed_splits(rows),
            *self._missed_labels(labels),
            *self._lost_classes(labels, rows),
        ]
        return labels._replace(warnings=[*labels.warnings, *source.refuse_for_training(doubts)])

    def _label_by_folder(self, rows: Ids) -> Labels:
        """Label by the folders inside the shards, or else by those around them, or by shard."""
        index = self._index
        codes, folders, empty = self._inner_folders()
        if len(folders) < 2:
            around = [shard.name.split("/")[:-1] for shard in index.shards]
            levels = [len(set(level)) for level in zip(*around, strict=False)]
            depth = next((at for at, count in enumerate(levels) if count > 1), 0)
            by_shard = [parts[depth] if depth < len(parts) else None for parts in around]
            if self._config.labels and self._shards_may_be_classes():
                by_shard = [PurePosixPath(shard.name).stem for shard in index.shards]
            # Unreadable shards count too, so that skipping one renumbers no class.
            outer = sorted(set(filter(None, by_shard)))
            if len(outer) > len(folders):
                places = {name: place for place, name in enumerate(outer)}
                codes = np.array([places.get(name or "", -1) for name in by_shard], np.int32)
                codes, folders, empty, self._lost = codes[index.shard_numbers], outer, set(), []
        return self._source.by_folder(codes[rows], folders, lambda at: index[int(rows[at])], empty)

    def _inner_folders(self) -> tuple[Integers, Sequence[str], set[str]]:
        """Return each member's class folder as `_encode` does, and the empty ones beside them."""
        names = self._index.inner_names
        if not _has_folders(names):
            return np.full(len(names), -1, np.int8), [], set()
        codes, folders = _folders_at(names, 0)
        depth, wrapper = 0, ""
        # An archive often wraps its classes in one folder, which data.path can't step into.
        while len(folders) == 1 and codes.min() >= 0:
            depth += 1
            deeper = _folders_at(names, depth)
            if deeper[0].min() < 0:
                break
            wrapper += f"{folders[0]}/"
            codes, folders = deeper
        parts = (name.rpartition("/") for name in self._index.empty_folders)
        empty = {name for above, slash, name in parts if above + slash == wrapper}
        return codes, folders, empty - set(folders)

    def _shards_may_be_classes(self) -> bool:
        """Say whether the shards lie side by side and are named like classes, as ImageNet's are.

        Such a name has no number, or starts its members' names.
        """
        index = self._index
        paths = [PurePosixPath(shard.name) for shard in index.shards]
        if len(paths) < 2 or len({path.parent for path in paths}) > 1:
            return False
        ends = [(paths[index.shard_numbers[row]].stem, index[row]) for row in (0, -1)]
        return not any(re.search(r"\d", path.stem) for path in paths) or all(
            name.rpartition("/")[2].startswith(f"{stem}_") for stem, name in ends
        )

    def _missed_labels(self, labels: Labels) -> list[str]:
        """Return a doubt if all members would be one class, though the shards hint at labels."""
        index, path = self._index, self._config.path
        if len(labels.classes) > 1 or self._stored or self._config.labels is not None:
            return []
        if index.class_names:
            advice = f"No row in {path} has a class"
        elif index.unused_label:
            advice = f"The .json members in {path} need data.label_field={index.unused_label}"
        elif self._shards_may_be_classes():
            advice = f"If each shard in {path} is a class, pass data.labels=folders"
        else:
            return []
        return [f"Every label would be 0. {advice}. To go without labels, pass data.labels=none."]

    def _lost_classes(self, labels: Labels, rows: Ids) -> list[str]:
        """Return a doubt if damage may hide a whole class, which would renumber the later ones."""
        index = self._index
        is_numbered = self._config.classes or index.class_names or self._source.has_listed_labels
        if not self._lost or is_numbered or not labels.classes:
            return []
        if self._stored and all(map(is_number, labels.classes)):
            return []
        pairs = np.unique(labels.numbers * len(index.shards) + index.shard_numbers[rows])
        _, shards_of_class = np.unique(pairs // len(index.shards), return_counts=True)
        if (shards_of_class > 1).all():  # classes are spread over the shards
            return []
        return [
            f"{self.root / self._lost[0]} can't be read. If it held a whole class, the others "
            "would get wrong numbers. Copy it again, or list the classes in data.classes."
        ]

    def shards_of(self, rows: Ids) -> list[int]:
        """Return the numbers of the shards that hold these rows."""
        is_used = np.zeros(len(self._index.shards), bool)
        is_used[self._index.shard_numbers[rows]] = True
        return list(np.flatnonzero(is_used).tolist())

    def _mixed_splits(self, rows: Ids) -> list[str]:
        """Return a doubt if the shards in use are of several splits, as on the Hugging Face Hub."""
        index = self._index
        by_split = {}
        for number in self.shards_of(rows):
            name = index.shards[number].name
            if split := SPLIT_WORDS.intersection(re.findall(r"[a-z]+", name.lower())):
                by_split[frozenset(split)] = name
        if len(by_split) < 2 or self._source.chosen is not None:
            return []
        one, other, *_ = by_split.values()
        return [
            f"{one} and {other} look like shards of different splits, which would be mixed. Set "
            f"data.path to a pattern for one of them, such as '{self.root}/train*'."
        ]


def hash_names(names: pa.ChunkedArray) -> str:
    """Return a hash of binary names that does not depend on how the array is chunked."""
    lengths, texts = xxhash.xxh3_64(), xxhash.xxh3_64()
    for part in _slices(names):
        _, offsets, data = part.buffers()
        ends = np.frombuffer(offsets, np.int32)[part.offset : part.offset + len(part) + 1]
        lengths.update(np.diff(ends).tobytes())
        texts.update(memoryview(data)[ends[0] : ends[-1]])
    return lengths.hexdigest() + texts.hexdigest()


def _slices(values: pa.ChunkedArray) -> Iterator[pa.Array]:
    for chunk in values.chunks:
        yield from (chunk.slice(start, _SLICE) for start in range(0, len(chunk), _SLICE))


def _has_folders(names: pa.ChunkedArray) -> bool:
    return any(pc.any(pc.match_substring(part, "/")).as_py() for part in _slices(names))


def _encode(values: pa.ChunkedArray) -> tuple[Integers, Sequence[str]]:
    """Return each value's position among the distinct values, or -1 for null, and those values."""
    encoded = values.dictionary_encode().combine_chunks()
    pa.default_memory_pool().release_unused()  # else Arrow keeps the memory of the parts
    distinct = name_list(encoded.dictionary)
    return encoded.indices.fill_null(-1).to_numpy(), distinct


def _folders_at(names: pa.ChunkedArray, depth: int) -> tuple[Integers, Sequence[str]]:
    """`_encode` each name's folder at this depth, which is null if it has none."""
    folders = []
    for part in _slices(names):
        split = pc.split_pattern(part, "/", max_splits=depth + 1)
        starts = split.offsets.to_numpy()
        is_short = np.diff(starts) <= depth + 1
        picked = split.values.take(pa.array(starts[:-1] + depth, mask=is_short))
        folders.append(picked.dictionary_encode())
    return _encode(pa.chunked_array(folders).unify_dictionaries())
