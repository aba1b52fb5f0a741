defaults:
  - /hydra/harness_schema/task@_here_
  - _self_

_target_: harness.tasks.bench.task.bench
name: bench
