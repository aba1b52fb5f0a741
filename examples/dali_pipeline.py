"""A DALI pipeline over root/<class>/<image>. The audit shows the repeats in its last batch.

python -m harness data=custom data.target=examples/dali_pipeline.py:pipeline +data.args.root=/images
"""

from nvidia.dali import Pipeline, fn


def pipeline(root, rank, world_size, batch_size=8):
    with Pipeline(batch_size, num_threads=2, device_id=None) as pipe:
        files, labels = fn.readers.file(
            file_root=root, shard_id=rank, num_shards=world_size, random_shuffle=True, name="files"
        )
        pipe.set_outputs(fn.resize(fn.decoders.image(files), size=[64, 64]), labels)
    return pipe
