defaults:
  - /hydra/harness_schema/torch@_here_
  - _self_

_target_: harness.loading.backends.torch_loader.TorchLoader
name: torch_loader
workers: null  # null: this rank's share of the usable cores
prefetch: 3    # chunks in flight for each worker
memory_mb: 8192
start_method: auto
pin_memory: true  # where batches go to a GPU
persistent: true  # workers outlive an epoch
threads: 1        # of torch and OpenCV, in each worker
