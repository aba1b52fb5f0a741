"""Telling a user's loader which epoch begins."""

from typing import Any

from torch.utils.data import DataLoader, Dataset

from harness.adapters.hugging_face_internals import stream_shuffles
from harness.adapters.loader_traits import samplers_of
from harness.system.errors import InputError


class EpochSetting:
    """Calls `set_epoch` as a training loop would, if `is_wanted`.

    It is called on the loader, or else on its parts and those of the DataLoaders inside it.
    """

    def __init__(self, loader: Any, is_wanted: bool) -> None:
        self.is_called = False
        self.may_shuffle = False  # some part takes the epoch, and likely shuffles with it
        self._is_wanted = self._is_required = is_wanted
        self._skips_datasets = False
        self._takes_epoch_itself = hasattr(loader, "set_epoch")
        self._epoch = 0
        self._told: list[Any] = []  # in this epoch
        self._outer_setters = epoch_setters(loader)

    def act_as_lightning(self) -> None:
        """Tell the samplers the epoch, as Lightning's Trainer does, but never a dataset."""
        if not self._is_wanted:
            self._is_wanted = self._skips_datasets = True

    def begin(self, epoch: int) -> None:
        """Call `set_epoch` on each part that the last epoch used."""
        earlier, self._epoch, self._told = self._told, epoch, []
        self._tell([*self._outer_setters, *earlier])

    def add_loader(self, loader: Any) -> None:
        """Call `set_epoch` on the parts of a DataLoader that is about to be iterated."""
        if not self._takes_epoch_itself:
            self._tell(epoch_setters(loader))

    def check(self, world_size: int) -> list[str]:
        """Return a warning, or raise, if `data.set_epoch=true` has found nothing to call."""
        if not self._is_required or self.is_called:
            return []
        message = (
            "data.set_epoch=true, but neither the loader, its sampler nor its dataset has a "
            "set_epoch."
        )
        if world_size == 1:  # many loaders get a DistributedSampler only on several ranks
            return [message]
        raise InputError(f"{message} Leave it out.")

    def close(self) -> None:
        self._told, self._outer_setters = [], []

    def _tell(self, setters: list[Any]) -> None:
        for setter in setters:
            if any(setter is told for told in self._told):
                continue
            self.may_shuffle |= shuffles_by_epoch(setter)
            if self._is_wanted and not (self._skips_datasets and isinstance(setter, Dataset)):
                setter.set_epoch(self._epoch)
                self.is_called = True
                self._told.append(setter)


def epoch_setters(loader: Any) -> list[Any]:
    """Return the loader if it has a `set_epoch`, and otherwise each part of it that has one."""
    if hasattr(loader, "set_epoch"):
        return [loader]
    parts = [getattr(loader, name, None) for name in ("sampler", "dataset", "root")]
    if isinstance(loader, DataLoader):
        parts += samplers_of(loader)
    return list({id(part): part for part in parts if hasattr(part, "set_epoch")}.values())


def shuffles_by_epoch(setter: Any) -> bool:
    """Say whether an object that has a `set_epoch` is likely to shuffle with it."""
    # These libraries' classes have a set_epoch whether they shuffle or not.
    if type(setter).__module__.startswith(("datasets.", "torchdata.", "accelerate.")):
        return stream_shuffles(setter)
    return bool(getattr(setter, "shuffle", True))
