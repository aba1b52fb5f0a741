"""The mix file, which says how much to draw from which files, and the row of each sample id.

The map from ids to rows is computed on demand, so it takes no memory for each sample. The end of
the module generates a sample mix.
"""

import json
import wave
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from harness.loading.data.bdd_video.samples import scene, write_drive
from harness.loading.data.zoe_mix.row_file import RowFile
from harness.loading.plan import PLAN_BYTES_PER_SAMPLE, Ids
from harness.loading.shuffle import permute
from harness.loading.workload import IndexContext
from harness.storage.cache import cached_folder
from harness.storage.location import Location, locate
from harness.storage.s3_client import Access
from harness.storage.text import read_yaml
from harness.system.errors import InputError
from harness.system.resources import require_memory

# These keys are accepted and do nothing, because rows are always brought to one schema.
_IGNORED_KEYS = ("do_dataset_cast", "do_dataset_format")
_PREVIEW_ROWS = 5


class Ingredient(NamedTuple):
    """One file of a mix, with the name, ratio and row limit of the source that lists it."""

    source: str
    path: Location
    ratio: Fraction = Fraction(1)
    num: int | None = None

    def quota(self, rows: int) -> int:
        """Return how many rows the mix takes, if the file has this many usable ones."""
        wanted = int(rows * self.ratio)
        return wanted if self.num is None else min(wanted, self.num)


class Mix(NamedTuple):
    """A mix file's files, and the number of rows that `task=preview` shows of each."""

    ingredients: list[Ingredient]
    xlsx_sample_num: int = _PREVIEW_ROWS


def read_mix(path: Location, access: Access) -> Mix:
    """Read a mix file. Any other path is taken as a mix of that one file of conversations."""
    if path.suffix.lower() not in (".yaml", ".yml"):
        return Mix([Ingredient(path.stem, path)])
    top = _settings(read_yaml(path), str(path), ("dataset", "xlsx_sample_num"))
    if not isinstance(top.get("dataset"), dict) or not top["dataset"]:
        raise InputError(f"{path}: `dataset:` must name the sources, each with its data_paths.")
    ingredients = []
    for source, node in top["dataset"].items():
        where = f"{path}: dataset.{source}"
        settings = _settings(node, where, ("ratio", "num", "data_paths"))
        ratio = _number(settings, "ratio", where, default=1)
        num = _row_count(settings, "num", where)
        if ratio and num != 0:
            files = _files(settings.get("data_paths"), path.parent, access, where)
            ingredients += [Ingredient(str(source), file, ratio, num) for file in files]
    if not ingredients:
        raise InputError(f"{path}: every source is turned off. Give one a ratio and num above 0.")
    sample_num = _row_count(top, "xlsx_sample_num", str(path))
    return Mix(ingredients, _PREVIEW_ROWS if sample_num is None else sample_num)


def _settings(node: Any, where: str, known: tuple[str, ...]) -> dict[str, Any]:
    """Return a YAML mapping with its keys in lower case and without its nulls."""
    if not isinstance(node, dict):
        raise InputError(f"{where} must be a mapping, with the keys {', '.join(known)}.")
    settings = {str(key).strip().lower(): value for key, value in node.items() if value is not None}
    if unknown := [key for key in settings if key not in known + _IGNORED_KEYS]:
        raise InputError(f"{where}: `{unknown[0]}` is not a key. Use {', '.join(known)}.")
    return settings


def _number(settings: dict[str, Any], key: str, where: str, default: int) -> Fraction:
    """Return a setting as an exact fraction, so that 100 rows at 0.29 are 29 and not 28."""
    value = settings.get(key, default)
    try:
        if isinstance(value, int | float | str) and 0 <= float(value) < 1e15:
            return Fraction(repr(float(value)))
    except ValueError:
        pass
    shown = f", not {value}" if isinstance(value, int | float | str) else ""
    raise InputError(f"{where}: {key} must be a number from 0 up, such as 2 or 0.5{shown}.")


def _row_count(settings: dict[str, Any], key: str, where: str) -> int | None:
    if key not in settings:
        return None
    number = _number(settings, key, where, default=0)
    if number.denominator != 1:
        raise InputError(f"{where}: {key} counts rows, so it must be a whole number.")
    return int(number)


def _files(names: Any, folder: Location, access: Access, where: str) -> list[Location]:
    names = [names] if isinstance(names, str) else names
    if not names or not isinstance(names, list) or not all(isinstance(n, str) for n in names):
        raise InputError(f"{where}: data_paths must be a list of files.")
    files = [locate(name.strip(), access, folder) for name in names]
    if missing := [str(file) for file in files if not (file.is_file() or file.is_dir())]:
        raise InputError(
            f"{where}: no such file: {', '.join(missing)}. Relative paths start at the mix file. "
            "Correct it, or turn the source off with ratio: 0."
        )
    return files


MAX_ROWS = 2**31 - 1
_IDS_AT_ONCE = 1 << 20  # bounds the temporary arrays


class Selection:
    """The rows that a mix takes from its files, numbered as samples.

    Each file is shuffled and gives its quota of rows, starting over if it has too few. All those
    rows are then shuffled together, and `limit` keeps the first of them.
    """

    def __init__(
        self,
        ingredients: Sequence[Ingredient],
        files: Sequence[RowFile],
        seed: int,
        limit: int | None,
    ) -> None:
        self.ingredients = ingredients
        self.files = files  # one for each ingredient
        self._seed = seed
        self.quotas = [
            ingredient.quota(file.usable)
            for ingredient, file in zip(ingredients, files, strict=True)
        ]
        if any(file.rows for file in files) and not any(file.usable for file in files):
            paths = ", ".join(dict.fromkeys(str(file.path) for file in files[:3]))
            raise InputError(
                f"No row of {paths} can be trained on: each is bad, too long, excluded, or "
                "switched off by its label or weights. data.on_error=fail names the bad ones."
            )
        self.total = sum(self.quotas)  # before the limit
        if not 0 < self.total <= MAX_ROWS:
            raise InputError(
                f"The mix gives {self.total:,} rows, of {sum(file.usable for file in files):,} "
                f"that can be used; it must give 1 to {MAX_ROWS:,}. Check each ratio and num."
            )
        self.size = min(self.total, limit or self.total)
        what, remedy = f"A mix of {self.size:,} rows", "Lower each ratio or num in the mix file."
        require_memory(self.size * PLAN_BYTES_PER_SAMPLE, what, remedy)
        self._starts = np.cumsum([0, *self.quotas])

    @property
    def is_limited(self) -> bool:
        """Whether `data.limit` leaves out some of the mix."""
        return self.size < self.total

    def locate(self, ids: Ids) -> Iterator[tuple[int, Ids, Ids]]:
        """Group the ids by file, and yield a file's number, its ids and their row numbers.

        Among very many ids, a file may be yielded more than once.
        """
        for start in range(0, len(ids), _IDS_AT_ONCE):
            some_ids = ids[start : start + _IDS_AT_ONCE]
            files, positions = self._quota_positions(some_ids)
            order = np.argsort(files, kind="stable")
            for group in np.split(order, np.flatnonzero(np.diff(files[order])) + 1):
                number = int(files[group[0]])
                file, ingredient = self.files[number], self.ingredients[number]
                # Seeded by name, so that a change to one source leaves the others' rows alone.
                seed = ingredient.source, ingredient.path.name, self._seed
                usable = permute(positions[group] % file.usable, file.usable, *seed)
                yield number, some_ids[group], file.row_numbers(usable)

    def read(self, ids: Ids) -> Iterator[tuple[int, RowFile, dict[str, Any]]]:
        """Yield each id with its file and its row, grouped by file. Holes are passed over."""
        for number, file_ids, rows in self.locate(ids):
            file = self.files[number]
            for id_, row in zip(file_ids.tolist(), rows.tolist(), strict=True):
                if row not in file.holes:
                    yield id_, file, file.read(row)[0]

    def selected(self, rows: Mapping[RowFile, Ids]) -> dict[RowFile, Ids]:
        """Return, for each file, those of these rows that the mix takes."""
        taken = {file: np.zeros(file.rows, bool) for file in rows}
        pairs = zip(self.files, self.quotas, strict=True)
        whole = {file for file, quota in pairs if quota >= file.usable and not self.is_limited}
        for file in whole & rows.keys():
            taken[file][:] = True
            taken[file][file.left_out] = False
        if any(len(numbers) for file, numbers in rows.items() if file not in whole):
            for number, _, numbers in self.locate(np.arange(self.size)):
                taken[self.files[number]][numbers] = True
        return {file: numbers[taken[file][numbers]] for file, numbers in rows.items()}

    def counts(self, ids: Ids | None = None) -> list[int]:
        """Count how many of these ids, or by default of all ids, each file holds."""
        if ids is None:
            if not self.is_limited:
                return self.quotas
            ids = np.arange(self.size)
        files, _ = self._quota_positions(ids)
        return [int(count) for count in np.bincount(files, minlength=len(self.files))]

    def _quota_positions(self, ids: Ids) -> tuple[Ids, Ids]:
        """Return the number of each id's file, and its position in that file's quota."""
        positions = permute(ids, self.total, "mix", self._seed)
        files = np.searchsorted(self._starts, positions, side="right") - 1
        return files, positions - self._starts[files]


_WORDS = ["the", "road", "bends", "past", "a", "field", "under", "clear", "sky", "前方", "路口"]
_MIX = """\
xlsx_sample_num: 5
dataset:
  chat: {data_paths: [chat.jsonl]}
  captions: {ratio: 0.5, data_paths: [captions.json]}
  video: {data_paths: [video.jsonl]}
  speech: {ratio: 2, num: 24, data_paths: [speech.jsonl]}
"""


def sample_mix(context: IndexContext) -> Path:
    """Return the generated mix file, writing it into the cache on first use."""
    folder = context.cache_dir / "zoe_mix" / "samples-v1"
    return cached_folder(folder, _write_files, context.progress) / "mix.yaml"


def _write_files(folder: Path) -> None:
    (folder / "mix.yaml").write_text(_MIX)
    random = np.random.default_rng(0)

    def row(media: str = "", path: str = "") -> dict[str, Any]:
        words = min(int(random.lognormal(np.log(100), 1)) + 1, 4000)
        question = f"<{media}>What is this?" if media else "Describe the way."
        turns = {"user": question, "assistant": " ".join(random.choice(_WORDS, words))}
        messages = [{"role": role, "content": text} for role, text in turns.items()]
        return {"messages": messages} | ({f"{media}s": [path]} if media else {})

    for number in range(16):
        _, jpeg = cv2.imencode(".jpg", scene(random)[..., ::-1])
        (folder / f"{number}.jpg").write_bytes(jpeg.tobytes())
        with wave.open(str(folder / f"{number}.wav"), "wb") as sound:
            sound.setparams((1, 2, 22_050, 0, "NONE", ""))
            tone = np.sin(np.arange(22_050 * (1 + number % 5)) * (0.05 + number / 100))
            sound.writeframes((8000 * tone).astype("<i2").tobytes())
    write_drive(folder / "drive.mov", seed=1, seconds=3)

    lines = {
        "chat": [row() for _ in range(260)],
        "video": [row("video", "drive.mov") for _ in range(4)],
        "speech": [row("audio", f"{number}.wav") for number in range(16)],
    }
    for name, rows in lines.items():
        text = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in rows)
        (folder / f"{name}.jsonl").write_text(text, "utf-8")
    captions = [row("image", f"{number % 16}.jpg") for number in range(192)]
    (folder / "captions.json").write_text(json.dumps(captions), "utf-8")
