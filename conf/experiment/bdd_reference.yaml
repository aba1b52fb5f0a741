# @package _global_
# The classic cluster benchmark: DALI's fused reader on the GPU, for one whole epoch.
defaults:
  - override /data: bdd_video
  - override /sampler: native
  - override /backend: dali_gpu
  - _self_

batch_size: 256
data:
  sequence_length: 4
  stride: 1
  size: 224
  dtype: float32
  dali_reader: video_resize
backend:
  prefetch: 2
sampler:
  stick_to_shard: true
measure:
  epochs: 1
  repeats: 1
