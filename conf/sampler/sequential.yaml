defaults:
  - /hydra/harness_schema/sampler@_here_
  - _self_

_target_: harness.loading.samplers.listed.Sequential
name: sequential
