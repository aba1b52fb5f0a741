defaults:
  - dali_cpu
  - _self_

name: dali_gpu
device: gpu
