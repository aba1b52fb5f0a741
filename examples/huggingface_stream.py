"""A shuffled Hugging Face stream. The audit shows that resuming it loses the shuffle buffer.

python -m harness data=custom data.target=examples/huggingface_stream.py:loader task=audit
"""

from datasets import Dataset
from datasets.distributed import split_dataset_by_node
from torchdata.stateful_dataloader import StatefulDataLoader


def loader(rank, world_size, buffer=50):
    rows = Dataset.from_dict({"id": range(400), "text": [f"row {n}" for n in range(400)]})
    stream = rows.to_iterable_dataset(num_shards=4)
    if buffer:
        stream = stream.shuffle(seed=0, buffer_size=buffer)
    return StatefulDataLoader(split_dataset_by_node(stream, rank, world_size), batch_size=10)
