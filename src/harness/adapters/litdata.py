"""The adapter of litdata's datasets, which need litdata's loader to split and resume them."""

from dataclasses import replace

from harness.adapters.base import LoaderAdapter
from harness.adapters.iterable import IterableAdapter
from harness.adapters.plain_dataset import in_data_loader
from harness.adapters.target import Target, collate_function
from harness.system.user_code import user_code

_DATASET_CLASSES = ("StreamingDataset", "CombinedStreamingDataset", "ParallelStreamingDataset")


def adapt(target: Target) -> LoaderAdapter | None:
    is_dataset = "litdata" in map(target.package_of_base, _DATASET_CLASSES)
    if not is_dataset or target.data.per_batch:
        return None
    from litdata import StreamingDataLoader

    with user_code():
        target = in_data_loader(
            target,
            StreamingDataLoader,
            batch_size=target.config.batch_size,
            drop_last=target.config.drop_last or None,  # None leaves the choice to the dataset
            collate_fn=collate_function(target.data) if target.data.collate else None,
        )
    data = replace(target.data, set_epoch=False)  # the loader counts the epochs itself
    return IterableAdapter(replace(target, data=data), as_is=False)
