"""Finding the parts of a user's loader that have a `set_epoch`."""

from typing import Any

from torch.utils.data import DataLoader


def epoch_setters(loader: Any) -> list[Any]:
    """Return the loader if it has a `set_epoch`, and otherwise each part of it that has one."""
    if hasattr(loader, "set_epoch"):
        return [loader]
    if (wrapped := wrapped_loader(loader)) is not None:
        loader = wrapped
    batch_sampler = getattr(loader, "batch_sampler", None)
    parts = [getattr(loader, name, None) for name in ("sampler", "dataset", "root")]
    parts += [batch_sampler, getattr(batch_sampler, "sampler", None)]
    return list({id(part): part for part in parts if hasattr(part, "set_epoch")}.values())


def wrapped_loader(loader: Any) -> Any:
    """Return the DataLoader inside a wrapper such as a prefetcher, or None."""
    attributes = () if isinstance(loader, DataLoader) else getattr(loader, "__dict__", {}).values()
    return next((value for value in attributes if isinstance(value, DataLoader)), None)


def shuffles_by_epoch(setter: Any) -> bool:
    """Say whether an object that has a `set_epoch` is likely to shuffle with it."""
    if not type(setter).__module__.startswith(("datasets.", "torchdata.")):
        return bool(getattr(setter, "shuffle", True))
    # These libraries' classes have a set_epoch either way. Only the private chain of steps in a
    # Hugging Face stream shows whether one of them shuffles.
    step = getattr(setter, "_ex_iterable", None)
    while step is not None and "Shuffled" not in type(step).__name__:
        step = getattr(step, "ex_iterable", None)
    return step is not None
