defaults:
  - /hydra/harness_schema/task@_here_
  - _self_

_target_: harness.tasks.audit.task.audit
name: audit
