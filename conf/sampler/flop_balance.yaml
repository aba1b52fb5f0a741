defaults:
  - /hydra/harness_schema/flop_balance@_here_
  - _self_

_target_: harness.loading.samplers.flop_balance.flop_balance
name: flop_balance
buckets: null  # default, a list of [height, width, weight], or a YAML file that holds one
