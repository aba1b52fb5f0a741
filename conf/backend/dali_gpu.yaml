defaults:
  - dali_cpu
  - _self_

name: dali_gpu
device: gpu
# For videos, workers is the number of pipelines, and null gives at most 7.
