"""The labels of videos and images, from their folders or from a list, and their numbering."""

import os
import unicodedata
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from harness.loading.data.label_list import read_label_list
from harness.loading.data.visual_config import VisualConfig
from harness.loading.plan import Ids
from harness.loading.shuffle import subset
from harness.storage.listing import file_key
from harness.storage.location import Location, locate
from harness.storage.text import read_lines
from harness.system.errors import InputError

NO_CLASS = -100  # the label that torch's losses ignore
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing", "eval"}
_MOST_CLASSES = 10_000_000


class Labels(NamedTuple):
    numbers: Ids  # for each file
    classes: list[str]
    warnings: list[str]


class LabelSource:
    """Says which files `data.labels` chooses, and then labels the files that were indexed."""

    def __init__(
        self, config: VisualConfig, root: Location, extensions: Collection[str], seed: int
    ) -> None:
        self._config, self._root = config, root
        self._listed: dict[str, str] | None = None
        self.chosen: frozenset[str] | None = None  # by `file_key`, after `data.limit`
        if config.labels is not None and config.labels.lower() != "folders":
            path = locate(config.labels, config.access)
            self._listed = read_label_list(path, root, extensions)
            keys = sorted(self._listed)
            self.chosen = frozenset(keys[at] for at in subset(len(keys), config.limit, seed))

    def share_kept(self, files: int) -> float:
        """Return the part of the data that `data.limit` keeps, if the folder has so many files."""
        available = files if self._listed is None else len(self._listed)
        return min(1, (self._config.limit or available) / available)

    def absent(self, index: pa.Table) -> dict[str, str]:
        """Return the listed files that the folder lacks, as bad files."""
        if self.chosen is None:
            return {}
        missing = self.chosen - set(map(file_key, _names(index)))
        if len(missing) == len(self.chosen):
            raise InputError(
                f"No file of {self._config.labels}, such as {min(missing)}, is in {self._root}. "
                "The list's paths start at data.path."
            )
        missing -= self._config.excluded().files_among(missing, self._root) if missing else set()
        why = f"is in {self._config.labels}, but is not there"
        return {f"{str(self._root).rstrip('/')}/{key}": why for key in sorted(missing)}

    def label(self, index: pa.Table, folders: Sequence[str]) -> Labels:
        """Number the files of an index. `folders` are all those at the top of the data."""
        names = _names(index)
        if self._listed is None:
            return self._by_folder(names, folders)
        present = sorted(set(self._listed.values()))
        are_numbers = all(label.isascii() and label.isdecimal() for label in present)
        classes = self._fixed_classes()
        if classes is None and are_numbers:
            if (count := max(map(int, present)) + 1) > _MOST_CLASSES:
                raise InputError(
                    f"{self._config.labels} has the label {count - 1}, which is past the limit of "
                    f"{_MOST_CLASSES:,} classes. If such numbers are names, list them in "
                    "data.classes."
                )
            classes = list(map(str, range(count)))
        classes = classes or present
        numbering = {name: number for number, name in enumerate(classes)}
        if are_numbers and not numbering.keys() >= set(present):
            numbering = {label: int(label) for label in present if int(label) < len(classes)}
        self._require_known(present, numbering, self._config.labels)
        numbers = [numbering[self._listed[file_key(name)]] for name in names]
        return Labels(np.array(numbers, np.int64), classes, _alike(classes))

    def _by_folder(self, names: list[str], folders: Sequence[str]) -> Labels:
        classes = self._fixed_classes() or list(folders)
        by_key = {file_key(name): number for number, name in enumerate(classes)}
        numbering = {name: by_key[file_key(name)] for name in folders if file_key(name) in by_key}
        if self._config.classes is None:
            numbering = {name: number for number, name in enumerate(folders)}
        self._require_known(folders, numbering, self._root)
        unlabelled = NO_CLASS if folders else 0  # a flat folder is one class
        numbers = np.array(
            [numbering.get(n.partition("/")[0], unlabelled) for n in names], np.int64
        )
        warnings = []
        if not folders and self._config.labels:
            warnings.append(f"{self._root} has no class folders, so every label is 0.")
        if stray := int((numbers == NO_CLASS).sum()):
            warnings.append(
                f"Files that lie beside the class folders get the label {NO_CLASS}: {stray:,}."
            )
        splits = [name for name in folders if name.lower() in _SPLITS]
        if 2 * len(splits) > len(folders):
            warnings.append(
                f"The folders {', '.join(splits)} are taken for classes, but look like splits. "
                f"Set data.path to one of them, such as {self._root / splits[0]}."
            )
        return Labels(numbers, classes, warnings)

    def _fixed_classes(self) -> list[str] | None:
        given = self._config.classes
        if given is None:
            return None
        if not isinstance(given, list):
            lines = read_lines(locate(str(given), self._config.access))
            given = [line.strip(" \t\r,;").strip('"') for line in lines]
        classes = [unicodedata.normalize("NFC", str(name)) for name in given if name != ""]
        if not classes or len(set(classes)) < len(classes):
            raise InputError(
                "data.classes must name each class once, in the order of their labels."
            )
        return classes

    def _require_known(
        self, found: Sequence[str], numbering: Collection[str], where: object
    ) -> None:
        if unknown := [name for name in found if name not in numbering]:
            raise InputError(
                f"{where} has the class {unknown[0]}, which data.classes lacks. Add it there, or "
                "leave its files out with a list."
            )


def top_folders(names: Sequence[str]) -> list[str]:
    """Return the folders at the top of these files' paths, sorted."""
    return sorted({name.partition("/")[0] for name in names if "/" in name})


def _names(index: pa.Table) -> list[str]:
    return list(map(os.fsdecode, index["name"].to_pylist()))


def _alike(classes: Sequence[str]) -> list[str]:
    """Return a warning if two classes differ only in letter case."""
    seen: dict[str, str] = {}
    for name in classes:
        if (other := seen.setdefault(name.casefold(), name)) != name:
            return [f"The labels {other} and {name} differ only in case, and count as two classes."]
    return []
