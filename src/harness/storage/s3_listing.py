"""Listing the objects under an S3 prefix, several pages at a time."""

from collections.abc import Callable, Iterator
from itertools import chain, pairwise
from typing import Any

from harness.storage.s3_client import Access, request_pool

Entry = dict[str, Any]  # one object, as ListObjectsV2 describes it

_RANGES_PER_THREAD = 2  # ranges differ in length, and some are empty


def list_objects(list_page: Callable[..., Any], access: Access, is_sorted: bool) -> Iterator[Entry]:
    """Yield every object once. `list_page` takes ListObjectsV2's options, and returns one page.

    Each page names the next, so a listing is serial. If the server's keys are sorted, a long one
    is therefore cut into ranges of keys, which are listed at the same time. Where the cuts lie
    changes only the speed.
    """
    pages = _pages(list_page)
    first = next(pages)
    entries = first.get("Contents", [])
    yield from entries
    cuts = []
    if first.get("IsTruncated") and entries and is_sorted:
        keys = [entry["Key"] for entry in entries]
        cuts = _cuts(list_page, keys, first.get("Prefix", ""), access.concurrency)
    if not cuts:
        yield from (entry for page in pages for entry in page.get("Contents", ()))
        return
    ranges = pairwise([entries[-1]["Key"], *cuts, None])
    listed = request_pool(access).map(lambda ends: _list_range(list_page, *ends), ranges)
    yield from chain.from_iterable(listed)


def _cuts(list_page: Callable[..., Any], keys: list[str], prefix: str, threads: int) -> list[str]:
    """Return sorted names that divide what follows `keys`, the first page under `prefix`.

    They are the later folders on the way down to the last key, and guesses if those are too few.
    """
    last = keys[-1]
    cuts: set[str] = set()
    parents = [prefix, *(last[: n + 1] for n in range(len(prefix), len(last)) if last[n] == "/")]
    for parent in parents:
        folders = list_page(Prefix=parent, Delimiter="/").get("CommonPrefixes", ())
        cuts.update(row["Prefix"] for row in folders if row["Prefix"] > last)
        if len(cuts) >= threads:
            break
    else:
        cuts.update(_likely_later_names(keys, len(prefix)))
    return sorted(cuts)[:: len(cuts) // (_RANGES_PER_THREAD * threads) + 1]


def _likely_later_names(keys: list[str], prefix_length: int) -> list[str]:
    """Return how later keys probably start, if they count on as these sorted ones do.

    After img_0000 to img_0999, that is img_1 to img_9.
    """
    last = keys[-1]
    shared = next((n for n in range(len(last)) if keys[0][n : n + 1] != last[n]), len(last))
    digits = {digit for key in keys for digit in key[shared : shared + 2] if digit.isalnum()}
    places = [n for n in range(prefix_length, len(last[: shared + 1])) if last[n] in digits]
    return sorted(last[:n] + digit for n in places for digit in digits if digit > last[n])


def _list_range(list_page: Callable[..., Any], after: str, last: str | None) -> list[Entry]:
    """Return the objects whose keys come after `after`, up to and including `last`."""
    entries: list[Entry] = []
    for page in _pages(list_page, StartAfter=after):
        for entry in page.get("Contents", ()):
            if last is not None and entry["Key"] > last:
                return entries
            # The other fields would double the memory that millions of entries take.
            entries.append({name: entry[name] for name in ("Key", "Size", "LastModified")})
    return entries


def _pages(list_page: Callable[..., Any], **options: str) -> Iterator[Any]:
    while True:
        page = list_page(**options)
        yield page
        if not page.get("IsTruncated"):
            return
        options = {"ContinuationToken": page["NextContinuationToken"]}
