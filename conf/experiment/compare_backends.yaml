# @package _global_
# Which backend is fastest here? One that can't run on this machine is marked, and passed over.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      backend: torch_loader,dali_cpu,dali_gpu
