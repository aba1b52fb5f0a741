# @package _global_
# As slurm_cpu, with a GPU for each rank. A job that gets none fails, and does not use the CPU.
defaults:
  - slurm_cpu
  - _self_

device: cuda
slurm:
  cpus_per_rank: 8
  gpus_per_node: ${ranks}
