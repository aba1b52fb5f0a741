defaults:
  - /hydra/harness_schema/native@_here_
  - _self_

_target_: harness.loading.backends.dali.sharded_reader.ShardedReader
name: native
shuffle: true
stick_to_shard: false  # false moves each rank to the next shard every epoch
