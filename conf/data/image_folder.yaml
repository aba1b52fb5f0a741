defaults:
  - /hydra/harness_schema/image_folder@_here_
  - _self_

_target_: harness.loading.data.image_folder.workload.ImageFolder
name: image_folder
path: null         # root/<class>/<image>, or a flat folder; null: generated samples
generated: false   # true lets open_loader read the generated samples
limit: null        # a seeded subset of this many images
on_error: fail     # or skip
exclude: null      # a list of files or rows to leave out, as task=scan writes it
concurrency: 32    # requests to S3 that a worker has in flight
anonymous: false   # read S3 without keys
requester_pays: false  # accept the charges of a requester-pays bucket
size: 224          # images are resized to this height and width
layout: source     # or jpeg, raw: read from a copy in cache_dir, made once at this size
labels: null       # null or folders; none; or a list file of paths and labels, which chooses the files
label_field: null  # in shards: the field of .json members, or the Parquet column, with the label
media_column: null # the Parquet column or WebDataset suffix to read, if a sample has several
classes: null      # their names in the order of their labels: a list, or a file with one on each line
fit: stretch       # or center_crop, random_crop, random_resized_crop
short_side: null   # to scale to before center_crop or random_crop; null: size
flip: 0            # the probability of mirroring a sample
transform: null    # file.py:fn, which takes and returns a sample's dict in the workers
decode: true       # false delivers the files' bytes, to test storage alone

# file is DALI's readers.file, and external is our storage layer. auto takes external from S3.
dali_reader: auto
read_ahead: false  # these three are options of readers.file
dont_use_mmap: false
prefetch_queue_depth: 1
