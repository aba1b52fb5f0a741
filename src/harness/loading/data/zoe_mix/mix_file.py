"""Read the mix file, which says which files to draw on and how much of each."""

from fractions import Fraction
from typing import Any, NamedTuple

from harness.storage.location import Location, locate
from harness.storage.s3_client import Access
from harness.storage.text import read_yaml
from harness.system.errors import InputError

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
