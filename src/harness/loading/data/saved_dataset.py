"""Open the folders that `datasets` writes with `save_to_disk`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness.loading.workload import IndexContext
from harness.storage.cache import cached_folder, digest, download
from harness.storage.listing import is_single_file, list_files
from harness.storage.location import Location
from harness.system.errors import InputError

_MARKERS = ("state.json", "dataset_dict.json")


def is_saved_dataset(path: Location) -> bool:
    return not is_single_file(path) and any((path / name).is_file() for name in _MARKERS)


def local_split(path: Location, context: IndexContext) -> Path:
    """Return the local folder of a saved dataset's only split.

    A dataset in S3 is first downloaded into the cache, because `datasets` memory-maps its files.
    """
    if not isinstance(path, Path):
        listing = list_files(path, (".arrow", ".json"))

        def fill(folder: Path) -> None:
            for done, name in enumerate(listing.names):
                context.progress.update(f"Downloading {listing.root}", done, len(listing.names))
                download((listing.root / name).open("rb"), folder / name.lstrip("/"))

        copy = context.cache_dir / "saved" / digest(str(path), listing.known)
        return local_split(cached_folder(copy, fill, context.progress), context)
    if not (path / "dataset_dict.json").exists():
        return path
    splits = sorted(split.parent for split in path.glob("*/state.json"))
    if len(splits) != 1:
        names = ", ".join(split.name for split in splits)
        raise InputError(f"{path} holds several splits ({names}). Name the folder of one.")
    return splits[0]


def load_saved(folder: Path | str) -> Any:
    """Open a saved split as a `datasets.Dataset` that gives Arrow tables."""
    with quiet_datasets() as datasets:
        return datasets.Dataset.load_from_disk(str(folder)).with_format("arrow")


@contextmanager
def quiet_datasets() -> Iterator[Any]:
    """Yield the `datasets` module with its progress bars off, because a loader never prints."""
    import datasets

    was_enabled = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        yield datasets
    finally:
        if was_enabled:
            datasets.enable_progress_bars()
