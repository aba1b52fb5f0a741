defaults:
  - /hydra/harness_schema/task@_here_
  - _self_

_target_: harness.tasks.tune.task.tune
name: tune
