# @package _global_
# Each job of a sweep becomes a Slurm job of `nodes` nodes with `ranks` tasks on each.
defaults:
  - override /hydra/launcher: submitit_slurm
  - _self_

slurm:
  partition: null
  account: null
  qos: null
  cpus_per_rank: 2
  gpus_per_node: null
  memory_gb: null  # for each node
  minutes: 60
  wait: true  # false queues all jobs and the report, and returns at once

hydra:
  mode: MULTIRUN  # without this, Hydra would silently run the job here
  launcher:
    nodes: ${nodes}
    tasks_per_node: ${ranks}
    partition: ${slurm.partition}
    account: ${slurm.account}
    qos: ${slurm.qos}
    cpus_per_task: ${slurm.cpus_per_rank}
    gpus_per_node: ${slurm.gpus_per_node}
    mem_gb: ${slurm.memory_gb}
    timeout_min: ${slurm.minutes}
