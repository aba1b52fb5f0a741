"""The adapter of a WebDataset pipeline that batches its samples itself."""

from harness.adapters.base import LoaderAdapter
from harness.adapters.plain_dataset import adapt_batches, holds_data_loader
from harness.adapters.target import Target


def adapt(target: Target) -> LoaderAdapter | None:
    if target.package_of_base("DataPipeline") != "webdataset" or holds_data_loader(target.value):
        return None
    is_batched = False
    for stage in target.value.pipeline:
        name = getattr(getattr(stage, "f", None), "__name__", None)
        if name in ("_batched", "_unbatched", "_unlisted"):
            is_batched = name == "_batched"
    return adapt_batches(target) if is_batched and target.data.per_batch is None else None
