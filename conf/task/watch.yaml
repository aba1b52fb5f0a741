defaults:
  - /hydra/harness_schema/task@_here_
  - _self_

_target_: harness.tasks.watch.task.watch
name: watch
