data:
  _target_: harness.data.image_folder.workload.ImageFolder
  name: image_folder
  path: images
  limit: null
  on_error: fail
  exclude: null
  concurrency: 32
  anonymous: false
  size: 16
  decode: true
  dali_reader: file
  read_ahead: false
  dont_use_mmap: false
  prefetch_queue_depth: 1
sampler:
  _target_: harness.samplers.chunked.Chunked
  name: chunked
  interleave: 24
backend:
  _target_: harness.backends.torch_loader.TorchLoader
  name: torch_loader
  workers: 1
  prefetch: 3
  memory_mb: 8192
  start_method: auto
  pin_memory: true
  persistent: true
  threads: 1
batch_size: 4
drop_last: false
seed: 2
device: cpu
cache_dir: null
task:
  _target_: harness.tasks.bench.bench
  name: bench
ranks: 1
nodes: 1
resume: false
parallel: 1
measure:
  seconds: 10.0
  epochs: 1
  repeats: 1
  timeout_s: null
  step_ms: 0.0
  cache: warm
  step: null
audit:
  budget_s: 600.0
  strict: false
  simulate_ranks: null
  against: null
scan:
  decode: true
  out: null
tune:
  budget_s: 600.0
  utilization: 0.95
  seconds: null
  memory_mb: null
profile: false
baseline: null
baseline_tolerance: 0.05
wandb:
  mode: auto
  project: loader-harness
  entity: null
  group: null
report:
  runs: outputs
  out: null
slurm: null
