defaults:
  - /hydra/harness_schema/backend@_here_
  - _self_

_target_: harness.backends.torch_loader.TorchLoader
name: torch_loader
workers: null  # null: this rank's share of the usable cores
prefetch: 3    # runs in flight for each worker
memory_mb: 8192
start_method: auto
