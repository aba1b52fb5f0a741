defaults:
  - /hydra/harness_schema/custom@_here_
  - _self_

_target_: harness.adapters.map_dataset.DatasetWorkload
name: custom
target: null      # pkg.module:name or file.py:name: a dataset, a loader, or a callable that gives one
command: null     # the script that follows -- on the command line, in place of a target
args: {}          # for a callable: +data.args.root=/data
pick: null        # if it gives several loaders: the index or key of one
per_batch: null   # true: each call of it, or each item of its dataset, is a whole batch
collate: null     # for a dataset: pkg.module:name or file.py:name; null: torch's default
id_key: null      # where a batch holds its samples' ids, such as id, meta.path or 1
set_epoch: false  # call a ready loader's set_epoch, as your training loop does
rebuild: false    # give a ready DataLoader the backend's workers, prefetch and so on
limit: null       # of a dataset, a seeded subset of this many samples
on_error: fail    # or skip a dataset's sample that raises
