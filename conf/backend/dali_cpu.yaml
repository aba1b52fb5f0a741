defaults:
  - /hydra/harness_schema/dali@_here_
  - _self_

_target_: harness.loading.backends.dali.planned_reader.open_dali
name: dali_cpu
device: cpu
workers: null  # null: this rank's share of the usable cores
prefetch: 3    # chunks in flight for each worker; batches under sampler=native
memory_mb: 8192
start_method: auto
