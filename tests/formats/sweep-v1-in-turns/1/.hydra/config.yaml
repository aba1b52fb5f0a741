data:
  _target_: harness.loading.data.image_folder.workload.ImageFolder
  name: image_folder
  path: images
  limit: null
  on_error: fail
  exclude: null
  concurrency: 32
  anonymous: false
  requester_pays: false
  size: 16
  layout: source
  labels: null
  classes: null
  fit: stretch
  short_side: null
  flip: 0.0
  transform: null
  decode: true
  dali_reader: ${harness_image_reader:${data.path},${sampler.name},${backend.name}}
  read_ahead: false
  dont_use_mmap: false
  prefetch_queue_depth: 1
sampler:
  _target_: harness.loading.samplers.chunked.Chunked
  name: chunked
  interleave: 24
backend:
  _target_: harness.loading.backends.torch_loader.TorchLoader
  name: torch_loader
  workers: 1
  prefetch: 3
  memory_mb: 8192
  start_method: auto
  pin_memory: true
  persistent: true
  threads: 1
batch_size: 2
drop_last: false
seed: 0
device: cpu
cache_dir: null
padding: mask
task:
  _target_: harness.tasks.bench.task.bench
  name: bench
ranks: 1
nodes: 1
resume: false
parallel: 1
measure:
  seconds: 10.0
  epochs: 1
  repeats: 2
  timeout_s: null
  step_ms: 0.0
  cache: warm
  step: null
  max_repeats: 8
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
watch:
  steps: null
  seconds: null
