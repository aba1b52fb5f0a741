"""The labels of videos and images, from their folders or from a list, and their numbering."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, overload

import numpy as np
import pyarrow as pa

from harness.loading.data.class_list import ClassList, classes_in_order, read_class_file
from harness.loading.data.config import VisualConfig
from harness.loading.data.indexing import name_list
from harness.loading.data.label_list import SPLIT_WORDS, LabelList, Row, read_label_list
from harness.loading.data.label_text import is_number
from harness.loading.plan import IGNORE_INDEX, Ids, Integers
from harness.loading.shuffle import subset
from harness.storage.listing import empty_folders, list_files
from harness.storage.location import Location, file_key, locate
from harness.system.errors import InputError

NO_CLASS = IGNORE_INDEX
_MOST_CLASSES = 10_000_000
_MOST_UNNAMED_IN_LIST = 100_000
# What tables have in the place of a missing label, and numbers that can't be one.
_NO_LABEL = re.compile(r"(?i)#?n/?a|<na>|nan|null|[?-]|#\w+[!?]|-\d+|-?\d*[.,]\d+(e[-+]?\d+)?")
_UNLABELLED = {-1: "has no label, unlike other members"}
_SPLIT_SUFFIXES = {"set", "data", "dataset", "split", "images", "imgs", "videos"}


class SparseClasses(Sequence[str]):
    """Class names that are made on demand. A label without a name is called by its number."""

    def __init__(self, names: Mapping[int, str], count: int) -> None:
        self._names, self._numbers = names, range(count)

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, at: int) -> str: ...
    @overload
    def __getitem__(self, at: slice) -> list[str]: ...
    def __getitem__(self, at: int | slice) -> str | list[str]:
        if isinstance(at, slice):
            return list(map(self._name, self._numbers[at]))
        return self._name(self._numbers[at])

    def __iter__(self) -> Iterator[str]:
        return map(self._name, self._numbers)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, SparseClasses):
            return (self._numbers, self._names) == (other._numbers, other._names)
        if not isinstance(other, list):
            return NotImplemented
        return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))

    def __repr__(self) -> str:
        return f"[{self[0]!r}, {self[1]!r}, ..., {self[-1]!r}]"

    def _name(self, number: int) -> str:
        return self._names.get(number, str(number))


class Labels(NamedTuple):
    numbers: Ids  # for each file
    classes: Sequence[str]
    warnings: list[str]
    renumbered: bool  # a state of version 1 was saved with other numbers for these files

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(np.ascontiguousarray(self.numbers, "<i8").data).hexdigest()[:16]


class StoredLabels(NamedTuple):
    """The numbering of the distinct labels that shards hold. Index -1 stands for a missing one."""

    labels: Labels  # with a number for each distinct label
    bad: dict[int, str]  # the labels that are unusable, and why


class LabelSource:
    """Says which files `data.labels` chooses, and then labels the files that were indexed."""

    def __init__(
        self,
        config: VisualConfig,
        root: Location,
        extensions: Collection[str],
        seed: int,
        names: Callable[[], Sequence[str]] | None = None,
    ) -> None:
        """`names` returns all files' names, if they are not those of the loose files in `root`."""
        self._config, self._root = config, root
        self._listed: _Numbering | None = None  # None also for a list without labels
        self._listed_files = 0
        self.chosen: frozenset[str] | None = None  # by `file_key`, after `data.limit`
        if config.labels is not None and config.labels.lower() not in ("folders", "none"):

            def list_names() -> Sequence[str]:
                (path,) = config.locations() or [root]
                return list_files(path, extensions).names

            list_path = locate(config.labels, config.access)
            listed = read_label_list(list_path, root, extensions, names or list_names)
            if listed.has_labels:
                given = self._given_classes({row.label for row in listed.rows.values()})
                listed.require_single_labels(given.numbers if given else (), extensions)
                self._listed = _number_list(listed, given)
            keys = sorted(self._listed.by_file if self._listed else listed.rows)
            self._listed_files = len(keys)
            self.chosen = frozenset(keys[at] for at in subset(len(keys), config.limit, seed))

    @property
    def has_listed_labels(self) -> bool:
        return self._listed is not None

    def share_kept(self, files: int) -> float:
        """Return the part of the data that `data.limit` keeps, if the folder has so many files."""
        available = self._listed_files or files
        return min(1, (self._config.limit or available) / available)

    def absent(self, index: pa.Table) -> dict[str, str]:
        """Return, as bad files, the listed files that the folder lacks or that have no label."""
        if self.chosen is None:
            return {}
        missing = self.chosen - set(map(file_key, name_list(index["name"])))
        if len(missing) == len(self.chosen):
            raise InputError(
                f"No file of {self._config.labels}, such as {min(missing)}, is in {self._root}. "
                "The list's paths start at data.path."
            )
        bad = dict.fromkeys(missing, f"is in {self._config.labels}, but is not there")
        bad |= self._listed.bad if self._listed else {}
        excluded = self._config.excluded().files_among(bad, self._root) if bad else set()
        root = str(self._root).rstrip("/")
        return {f"{root}/{key}": bad[key] for key in sorted(bad.keys() - excluded)}

    def label(self, index: pa.Table, folders: Sequence[str]) -> Labels:
        """Number the files of an index. `folders` are those at the top that hold any such file."""
        names = name_list(index["name"])
        if (self._config.labels or "").lower() == "none":
            return Labels(np.zeros(len(names), np.int64), [], [], renumbered=False)
        if self._listed is None:
            places = {folder: place for place, folder in enumerate(folders)}
            codes = np.array([places.get(name.partition("/")[0], -1) for name in names], np.int64)
            return self.by_folder(codes, folders, names.__getitem__)
        numbers = np.array([self._listed.by_file[file_key(name)] for name in names], np.int64)
        doubts = self.refuse_for_training(self._listed.doubts)
        return Labels(numbers, self._listed.classes, doubts, self._listed.renumbered)

    def number_stored(self, texts: Sequence[str], names: Sequence[str] | None) -> StoredLabels:
        """Number the distinct labels in shards, by the rules for a list's.

        If the shards record class `names`, the labels are positions among those.
        """
        root = self._root
        if many := next((text for text in texts if text.startswith(("[", "{"))), None):
            raise InputError(
                f"{root} has the label {many[:80]}, which is not one class. Set data.label_field "
                "to a field that holds one, or pass data.labels=none."
            )
        labels = [unicodedata.normalize("NFC", text.strip()) for text in texts]
        given = self._given_classes(set(names or labels))
        if names and all(map(is_number, labels)):
            if given:
                by_position = {str(number): name for number, name in enumerate(names)}
                labels = [by_position.get(label, label) for label in labels]
            else:  # two classes may share a name, as ImageNet's cranes do
                numbers = np.array([*(min(int(each), len(names)) for each in labels), NO_CLASS])
                past = np.flatnonzero(numbers == len(names)).tolist()
                bad = {at: f"has the label {labels[at][:80]}, which has no class" for at in past}
                return StoredLabels(Labels(numbers, list(names), [], False), bad | _UNLABELLED)
        rows = {str(at): Row(label, 0) for at, label in enumerate(labels) if label}
        known = given.numbers if given else {}
        if all(row.label not in known and _NO_LABEL.fullmatch(row.label) for row in rows.values()):
            raise InputError(
                f"No label in {root}, such as {labels[0][:80]!r}, is a class. Set data.label_field "
                "to a field that holds one, or pass data.labels=none."
            )
        numbering = _number_list(LabelList(root, rows, is_named=True), given)
        numbers = np.array([numbering.by_file.get(str(at), NO_CLASS) for at in range(len(labels))])
        bad = {
            at: f"has the label {labels[at][:80]!r}, which is no class like the others. If it "
            "names one, list the classes in data.classes"
            for at in np.flatnonzero(numbers == NO_CLASS).tolist()
        }
        doubts = self.refuse_for_training(numbering.doubts)
        found = Labels(np.append(numbers, NO_CLASS), numbering.classes, doubts, False)
        return StoredLabels(found, bad | _UNLABELLED)

    def by_folder(
        self,
        codes: Integers,
        folders: Sequence[str],
        name_of: Callable[[int], str],
        empty: Collection[str] = (),
    ) -> Labels:
        """Label files by `codes`: the position of each one's folder in `folders`, or -1.

        `empty` names the folders in an archive that hold nothing.
        """
        given = self._given_classes({file_key(name) for name in folders})
        if given:
            by_key = {file_key(name): number for name, number in given.numbers.items()}
            _require_known(list(map(file_key, folders)), by_key, self._root)
            numbering = {name: by_key[file_key(name)] for name in folders}
            classes, renumbered = _class_names(given.numbers), given.differs_from_lines
        else:
            # A split may have no file of some class, whose folder keeps the others' numbers.
            classes = (
                sorted([*folders, *empty, *empty_folders(self._root, folders)]) if folders else []
            )
            numbering = {name: number for number, name in enumerate(classes)}
            renumbered = classes[: len(folders)] != list(folders)
        unlabelled = NO_CLASS if folders else 0  # a flat folder is one class
        numbers = np.array([*(numbering[name] for name in folders), unlabelled], np.int64)[codes]

        doubts: list[str] = []
        warnings: list[str] = []
        no_labels = "To go without labels, pass data.labels=none."
        if not folders and (self._config.labels or len(classes) > 1):
            doubts.append(
                f"{self._root} has no class folders, so every label would be 0. Set data.path to "
                f"the folder above them, or data.labels to a list. {no_labels}"
            )
        if self._listed_files and len(folders) == 1 and not given:
            doubts.append(
                f"{self._config.labels} has no labels, and all files are in the folder "
                f"{folders[0]}, so they would be one class. Add labels to the list, or set "
                "data.path to the folder that holds the class folders."
            )
        if not given and (splits := _splits_among(folders)):
            split = self._root / splits[0]
            remedy = f"Set data.path to one of them, such as {split}"
            if not split.is_dir():  # it lies inside an archive
                remedy = "Name the files of one and their classes in a list, as data.labels"
            doubts.append(
                f"The folders {', '.join(splits)} would be classes, but look like splits. "
                f"{remedy}. If they are classes, list them in data.classes. {no_labels}"
            )
        if len(stray := np.flatnonzero(numbers == NO_CLASS)):
            (warnings if self._config.on_error == "skip" else doubts).append(
                f"Files beside the class folders have no class, but the label {NO_CLASS}: "
                f"{len(stray):,}, such as {self._root / name_of(stray[0])}. Move them, or list "
                f"them in data.exclude. {no_labels}"
            )
        return Labels(numbers, classes, self.refuse_for_training(doubts) + warnings, renumbered)

    def refuse_for_training(self, doubts: list[str]) -> list[str]:
        """Raise the first doubt about the labels. If they are only measured, return them all."""
        if doubts and self._config.is_for_training:
            raise InputError(doubts[0])
        return doubts

    def _given_classes(self, labels: Collection[str]) -> ClassList | None:
        given = self._config.classes
        if given is None:
            return None
        if not isinstance(given, list):
            return read_class_file(locate(str(given), self._config.access), labels)
        return classes_in_order([unicodedata.normalize("NFC", str(n)) for n in given if n != ""])


class _Numbering(NamedTuple):
    """The numbers of a list's labels. Files are named by their `file_key`."""

    by_file: dict[str, int]
    bad: dict[str, str]  # the files whose label is unusable, and why
    classes: Sequence[str]
    doubts: list[str]
    renumbered: bool


def _number_list(listed: LabelList, given: ClassList | None) -> _Numbering:
    """Number a list's labels. Where they are mostly numbers, each keeps its value."""
    known = given.numbers if given else {}
    counts = Counter(row.label for row in listed.rows.values())
    usable = [label for label in counts if label in known or not _NO_LABEL.fullmatch(label)]
    digits = list(filter(is_number, usable))
    are_numbers = bool(digits) and (
        2 * len(digits) >= len(usable)
        or 2 * sum(counts[label] for label in digits) >= sum(counts[label] for label in usable)
    )
    doubts = []
    if are_numbers and not known.keys() >= set(digits):
        numbering = {label: int(label) for label in digits}
        if given:
            _require_matching_numbers(listed, numbering, given)
            numbering = known | numbering
        names = known or _folders_of_numbers(listed, numbering)
        classes = _class_names(names, max(numbering.values()) + 1, listed.path)
    elif given:
        _require_known(digits if are_numbers else usable, known, listed.path)
        numbering, classes = known, _class_names(known)
    else:
        classes = sorted(usable)
        numbering = {name: number for number, name in enumerate(classes)}
        doubts = _alike(classes)

    by_file, bad = {}, {}
    expected = "a whole number from 0 on, as the others are" if are_numbers else "a class"
    for key, (label, line) in listed.rows.items():
        if label in numbering:
            by_file[key] = numbering[label]
        else:
            bad[key] = (
                f"has the label {label[:80]} in {listed.unit} {line} of {listed.path}, which is "
                f"not {expected}. If it names a class, list the classes in data.classes"
            )
    if not by_file:
        raise InputError("No file has a usable label: {} {}.".format(*next(iter(bad.items()))))
    renumbered = bool(given and given.differs_from_lines and not are_numbers)
    return _Numbering(by_file, bad, classes, doubts, renumbered)


def _folders_of_numbers(listed: LabelList, numbering: Mapping[str, int]) -> dict[str, int]:
    """Return each folder's label, if the list numbers class folders unlike their sorted order.

    UCF101's training list counts from 1, and its test list has only folders. With the folders for
    its classes' names, `open_loader` notices that the two loaders' labels disagree.
    """
    numbers: dict[str, int] = {}
    for key, row in listed.rows.items():
        folder, slash, _ = key.partition("/")
        number = numbering.get(row.label)
        if number is not None and (not slash or numbers.setdefault(folder, number) != number):
            return {}
    are_classes = 1 < len(numbers) == len(set(numbers.values())) < len(listed.rows)
    is_sorted = all(numbers[folder] == at for at, folder in enumerate(sorted(numbers)))
    return numbers if are_classes and not is_sorted and not any(map(is_number, numbers)) else {}


def _require_matching_numbers(
    listed: LabelList, numbering: Mapping[str, int], given: ClassList
) -> None:
    """Refuse numeric labels that `data.classes` lacks, or that may count from 1 unlike it."""
    names = {number: name.casefold() for name, number in given.numbers.items()}
    least = min(numbering.values())

    def files_named_after_class(shift: int) -> int:
        return sum(
            names.get(numbering[row.label] - shift) in key.casefold().split("/")
            for key, row in listed.rows.items()
            if row.label in numbering
        )

    if least > 0 and not given.is_numbered and max(numbering.values()) <= len(names):
        from_0, from_1 = map(files_named_after_class, (0, 1))
        if from_1 > from_0 or (least == 1 and from_1 == from_0):
            first = next(iter(given.numbers))
            raise InputError(
                f"{listed.path} has no label 0, so it may count from 1, while data.classes counts "
                "from 0. Give data.classes a file with each class's number before its name: "
                f"`1 {first}` or `0 {first}`."
            )
    _require_known(list(numbering), {k for k, n in numbering.items() if n in names}, listed.path)


def _require_known(found: Sequence[str], known: Collection[str], where: object) -> None:
    if unknown := [name for name in found if name not in known]:
        raise InputError(
            f"{where} has the class {unknown[0]}, which data.classes lacks. Add it there, or "
            "leave its files out with a list."
        )


def _class_names(
    numbers: Mapping[str, int], least_count: int = 0, where: object = "data.classes"
) -> Sequence[str]:
    """Return the name of every label up to the highest, in memory that does not grow with it."""
    names = {number: name for name, number in numbers.items()}
    count = max(least_count, max(names, default=-1) + 1)
    if count > _MOST_CLASSES:
        raise InputError(
            f"{where} has the label {count - 1}, which is past the limit of {_MOST_CLASSES:,} "
            "classes. If such numbers are names, list them in data.classes."
        )
    classes = SparseClasses(names, count)
    return classes if count - len(names) > _MOST_UNNAMED_IN_LIST else list(classes)


def _splits_among(folders: Sequence[str]) -> list[str]:
    """Return the folders that are named like splits, if that can hardly be chance.

    One `train` among other names is a class. So are `bullet_train` and `test_tube`, but not
    `seg_train` and `seg_test`, which differ only in the split.
    """
    by_rest: dict[tuple[str, ...], dict[str, set[str]]] = {}
    for name in folders:
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?=set$)", " ", name).lower()
        words = re.findall(r"[^\W\d_]+", spaced)
        if split := SPLIT_WORDS.intersection(words):
            rest = tuple(word for word in words if word not in split | _SPLIT_SUFFIXES)
            by_rest.setdefault(rest, {})[name] = split
    for rest, splits in by_rest.items():
        if len(set(map(frozenset, splits.values()))) > 1 or (
            not rest and 2 * len(splits) > len(folders)
        ):
            return list(splits)
    return []


def top_folders(names: Sequence[str]) -> list[str]:
    """Return the folders at the top of these files' paths, sorted."""
    return sorted({name.partition("/")[0] for name in names if "/" in name})


def _alike(classes: Sequence[str]) -> list[str]:
    """Return a doubt if two classes differ only in letter case."""
    seen: dict[str, str] = {}
    for name in classes:
        if (other := seen.setdefault(name.casefold(), name)) != name:
            return [
                f"The labels {other} and {name} differ only in case. Spell them alike or, if they "
                "are two classes, list the classes in data.classes."
            ]
    return []
