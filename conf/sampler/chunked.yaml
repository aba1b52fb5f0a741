defaults:
  - /hydra/harness_schema/chunked@_here_
  - _self_

_target_: harness.loading.samplers.chunked.Chunked
name: chunked
interleave: 24  # chunks mixed at a time; more shuffles better and takes more memory
