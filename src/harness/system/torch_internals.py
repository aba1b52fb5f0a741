"""Every use of a private part of torch, so that a change in torch is mended in one place."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map_only
from torch.utils.data._utils import fetch
from torch.utils.data._utils.pin_memory import pin_memory

__all__ = ["keystr", "pin_memory", "tree_flatten_with_path", "tree_leaves", "tree_map_only"]


def stop_workers(iterator: Any) -> None:
    """Stop the workers of a DataLoader's iterator, if it has any. There is no public way."""
    if shutdown := getattr(iterator, "_shutdown_workers", None):
        shutdown()


def stop_persistent_workers(loader: Any) -> None:
    stop_workers(getattr(loader, "_iterator", None))


def index_sampler(loader: Any) -> Iterable[Any]:
    """Return the sampler that gives a DataLoader the indices of each batch."""
    sampler: Iterable[Any] = loader._index_sampler
    return sampler


def set_loader_attributes(loader: Any, **attributes: Any) -> None:
    """Change a DataLoader in place, past its guard against changes after construction."""
    vars(loader).update(attributes)


def wrap_fetchers(wrapper: Callable[[Any, Any, bool, Callable[[Any, Any], Any]], Any]) -> None:
    """Send the making of every DataLoader batch in this process through `wrapper`.

    It is given the fetcher, the sampler's index, whether the dataset is map-style, and torch's
    `fetch(fetcher, index)`. A fetcher has `dataset`, `collate_fn` and `auto_collation`.
    """

    def wrap(fetcher_class: Any, is_map_style: bool) -> None:
        original = fetcher_class.fetch
        fetcher_class.fetch = lambda fetcher, index: wrapper(fetcher, index, is_map_style, original)

    wrap(fetch._MapDatasetFetcher, True)
    wrap(fetch._IterableDatasetFetcher, False)


def fake_backend() -> str:
    """Return the name of a process group backend whose collectives exchange nothing."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401 (registers the backend)

    return "fake"
