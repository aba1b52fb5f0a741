# @package _global_
# How many workers pay off?
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      backend.workers: 1,2,4,8,16
