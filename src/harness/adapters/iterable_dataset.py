"""The adapter of a user's IterableDataset, which the harness puts into a DataLoader."""

from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from harness.adapters.base import LoaderAdapter
from harness.adapters.data_loader import DataLoaderAdapter
from harness.adapters.rebuild import apply_backend, torch_backend
from harness.adapters.target import Target, collate_function
from harness.loading.assembly import workers_of
from harness.loading.backends.workers import start_method
from harness.system.errors import UnsupportedError


def adapt(target: Target) -> LoaderAdapter | None:
    """Batch the dataset with the backend's settings. It must order and split itself."""
    dataset, config = target.value, target.config
    if target.gives_batches or not isinstance(dataset, IterableDataset):
        return None
    backend, workers = torch_backend(config), workers_of(config, target.placement)
    if config.sampler.name not in ("chunked", "native"):
        raise UnsupportedError("An IterableDataset sets its own order. Leave sampler out.")
    loader_class: Any = DataLoader
    if hasattr(dataset, "state_dict"):
        from torchdata.stateful_dataloader import StatefulDataLoader

        loader_class = StatefulDataLoader
    loader = loader_class(
        dataset,
        config.batch_size,
        num_workers=workers,
        collate_fn=collate_function(target.data),
        drop_last=config.drop_last,
        multiprocessing_context=start_method(backend.start_method) if workers else None,
    )
    has_set_epoch = hasattr(dataset, "set_epoch")
    if has_set_epoch:  # a worker that lives on would never hear of the next epoch
        config = replace(config, backend=replace(backend, persistent=False))
    apply_backend(loader, config, target.placement)
    data = replace(target.data, set_epoch=has_set_epoch)
    return DataLoaderAdapter(replace(target, value=loader, data=data), as_is=False)
