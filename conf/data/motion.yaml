defaults:
  - /hydra/harness_schema/motion@_here_
  - _self_

_target_: harness.loading.data.motion.workload.Motions
name: motion
path: null         # a JSON array of records, or a list of such files; null: generated samples
generated: false   # true lets open_loader read the generated samples
limit: null        # a seeded subset of this many records
on_error: fail     # or skip
exclude: null      # a list of files or rows to leave out, as task=scan writes it
concurrency: 32    # requests to S3 that a worker has in flight
anonymous: false   # read S3 without keys
requester_pays: false  # accept the charges of a requester-pays bucket
media_root: null   # the folder that the records' paths start from; null: each file's own
duplicate_meta: 1  # how often each file is repeated: one count, or a list
split: train       # or test
min_frames: 40     # training motions that are shorter or longer are left out
max_frames: 200
mean_path: null    # a .npy or .pt file with each feature's mean; null: 0
std_path: null     # the same for the standard deviation; null: 1
