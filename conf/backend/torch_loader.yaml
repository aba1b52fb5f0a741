defaults:
  - /hydra/harness_schema/torch@_here_
  - _self_

_target_: harness.loading.backends.torch_loader.TorchLoader
name: torch_loader
workers: null  # null: this rank's share of the usable cores
memory_mb: 8192
start_method: auto
in_order: null  # false lets your own DataLoader deliver whichever batch is ready first

# The size of each worker's thread pools. For your own data it is null, which leaves them alone.
threads: ${harness_if:${harness_is_custom:${data.name}},null,1}

# Under data.rebuild these are null, and a null key leaves your DataLoader's setting as it is.
prefetch: ${harness_if:${oc.select:data.rebuild,false},null,3}       # chunks in flight for each worker
pin_memory: ${harness_if:${oc.select:data.rebuild,false},null,true}  # where batches go to a GPU
persistent: ${harness_if:${harness_is_custom:${data.name}},null,true}  # workers outlive an epoch; not for your own dataset
