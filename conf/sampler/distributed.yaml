defaults:
  - /hydra/harness_schema/sampler@_here_
  - _self_

_target_: harness.samplers.distributed.Distributed
name: distributed
