defaults:
  - /hydra/harness_schema/bdd_video@_here_
  - _self_

_target_: harness.loading.data.bdd_video.workload.VideoClips
name: bdd_video
path: null         # a folder of videos, or one; null: generated samples
generated: false   # true lets open_loader read the generated samples
limit: null        # a seeded subset of this many files
on_error: fail     # or skip
exclude: null      # a list of files or rows to leave out, as task=scan writes it
concurrency: 32    # requests to S3 that a worker has in flight
anonymous: false   # read S3 without keys
requester_pays: false  # accept the charges of a requester-pays bucket
sequence_length: ${harness_if:${oc.select:sampler.buckets,null},49,4}
stride: 1          # frames between the frames of a clip
step: null         # frames between the starts of clips; null: sequence_length × stride
size: 224          # frames are resized to this height and width
layout: source     # or h264, jpeg, raw: read from a copy in cache_dir, made once at this size
clips_per_video: null  # this many from each video, at new random starts in each epoch
fps: null          # take frames at this rate, and count stride and step in those
labels: null       # folders, or a list file of paths and labels, which also chooses the files
label_field: null  # in shards: the field of .json members, or the Parquet column, with the label
media_column: null # the Parquet column or WebDataset suffix to read, if a sample has several
classes: null      # their names in the order of their labels: a list, or a file with one on each line
fit: stretch       # or center_crop, random_crop, random_resized_crop
short_side: null   # to scale to before center_crop or random_crop; null: size
flip: 0            # the probability of mirroring a sample
transform: null    # file.py:fn, which takes and returns a sample's dict in the workers
dtype: uint8       # or float32, also 0–255
dali_reader: experimental  # or video_resize, with backend=dali_gpu sampler=native
