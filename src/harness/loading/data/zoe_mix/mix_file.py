"""The mix file: which files to draw on, and how much of each."""

from fractions import Fraction
from typing import Any, NamedTuple

from harness.storage.location import Location, locate
from harness.storage.s3_client import Access
from harness.storage.text import read_yaml
from harness.system.errors import InputError

_NEEDLESS = ("do_dataset_cast", "do_dataset_format")  # rows always come to one schema
_PREVIEW_ROWS = 5


class Ingredient(NamedTuple):
    source: str
    path: Location
    ratio: Fraction = Fraction(1)
    num: int | None = None

    def quota(self, rows: int) -> int:
        wanted = int(rows * self.ratio)
        return wanted if self.num is None else min(wanted, self.num)


class Mix(NamedTuple):
    ingredients: list[Ingredient]
    xlsx_sample_num: int = _PREVIEW_ROWS


def read_mix(path: Location, access: Access) -> Mix:
    """Of a mix file, or of one file of conversations on its own."""
    if path.suffix.lower() not in (".yaml", ".yml"):
        return Mix([Ingredient(path.stem, path)])
    top = _settings(read_yaml(path), str(path), ("dataset", "xlsx_sample_num"))
    if not isinstance(top.get("dataset"), dict) or not top["dataset"]:
        raise InputError(f"{path}: `dataset:` must name the sources, each with its data_paths.")
    ingredients = []
    for source, node in top["dataset"].items():
        where = f"{path}: dataset.{source}"
        own = _settings(node, where, ("ratio", "num", "data_paths"))
        ratio, num = _number(own, "ratio", where, 1), _whole(own, "num", where)
        if ratio and num != 0:
            files = _files(own.get("data_paths"), path.parent, access, where)
            ingredients += [Ingredient(str(source), file, ratio, num) for file in files]
    if not ingredients:
        raise InputError(f"{path}: every source is turned off. Give one a ratio and num above 0.")
    sample_num = _whole(top, "xlsx_sample_num", str(path))
    return Mix(ingredients, _PREVIEW_ROWS if sample_num is None else sample_num)


def _settings(node: Any, where: str, known: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(node, dict):
        raise InputError(f"{where} must be a mapping, with the keys {', '.join(known)}.")
    settings = {str(key).strip().lower(): value for key, value in node.items() if value is not None}
    if unknown := [key for key in settings if key not in known + _NEEDLESS]:
        raise InputError(f"{where}: `{unknown[0]}` is not a key. Use {', '.join(known)}.")
    return settings


def _number(settings: dict[str, Any], key: str, where: str, default: int) -> Fraction:
    """Exact, so that 100 rows at 0.29 are 29."""
    value = settings.get(key, default)
    try:
        if isinstance(value, int | float | str) and 0 <= float(value) < 1e15:
            return Fraction(repr(float(value)))
    except ValueError:
        pass
    shown = f", not {value}" if isinstance(value, int | float | str) else ""
    raise InputError(f"{where}: {key} must be a number from 0 up, such as 2 or 0.5{shown}.")


def _whole(settings: dict[str, Any], key: str, where: str) -> int | None:
    if key not in settings:
        return None
    if (number := _number(settings, key, where, 0)).denominator != 1:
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
