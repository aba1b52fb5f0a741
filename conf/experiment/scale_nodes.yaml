# @package _global_
# Does storage keep up as nodes are added? Add launcher=slurm_gpu, or your site's, to change that.
defaults:
  - override /launcher: slurm_cpu
  - _self_

hydra:
  sweeper:
    params:
      nodes: 1,2,4
