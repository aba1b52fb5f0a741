"""The adapter of transformers' Trainer, accelerate's loaders, and batched `datasets` streams."""

from harness.adapters.base import LoaderAdapter
from harness.adapters.hugging_face_internals import stream_is_batched
from harness.adapters.iterable import IterableAdapter
from harness.adapters.plain_dataset import adapt_batches
from harness.adapters.target import Target
from harness.system.user_code import user_code


def adapt(target: Target) -> LoaderAdapter | None:
    if target.package_of_base("Trainer") == "transformers":
        with user_code():
            loader = target.value.get_train_dataloader()
        return target.adapt_loader(loader)
    if target.package_of_base("DataLoaderAdapter") == "accelerate":
        adapter = IterableAdapter(target)
        if not target.value.use_stateful_dataloader:  # it has a state_dict, which would raise
            adapter.stateful = None
        # Its other kind of loader pads through a sampler, which `traits_of` recognises.
        adapter.traits.pads_last_batch = target.package_of_base("DataLoaderDispatcher") is not None
        return adapter
    if target.data.per_batch is None and stream_is_batched(target.value):
        return adapt_batches(target)
    return None
