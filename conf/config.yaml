defaults:
  - /hydra/harness_schema/config@_here_
  - _self_
  - task: bench
  - data: bdd_video
  - sampler: chunked
  - backend: torch_loader
  - launcher: null
  - experiment: null
  - override hydra/sweeper: harness
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

batch_size: 32    # for each rank
drop_last: false  # true leaves out the samples that don't fill an epoch's last step
padding: short    # a batch holds only real samples; mask fills it up with id -1, and repeat with samples
seed: 0
device: auto      # where batches end up: auto (a GPU if there is one), cpu or cuda
cache_dir: null   # null: $HARNESS_CACHE_DIR, else the user's cache folder
ranks: 1          # processes on each node
nodes: 1          # more than one needs a launcher
resume: false     # a sweep runs only the jobs that its folder has no finished result for
parallel: 1       # jobs of a sweep that may run at once

measure:
  seconds: 10      # the shortest timed window
  epochs: null     # time this many whole epochs in place of the window
  repeats: 3       # trials, each in fresh processes
  max_repeats: 8   # unless repeats is set, a sweep gives undecided jobs up to this many
  timeout_s: null  # a trial's deadline; null: only a stall of five minutes ends it
  step_ms: 0       # the training step to feed; 0 runs flat out
  step: null       # or your own, as pkg.module:fn or file.py:fn; it is given each batch
  cache: warm      # or cold

profile: false  # one more trial, which lists the workers' hottest functions

audit:
  budget_s: 600         # when it runs out, the verdict is partial
  strict: false         # warnings fail it too, and so does the verdict unchecked
  accept: []            # kinds of finding that you know of, which then fail nothing
  simulate_ranks: null  # rehearse this many ranks on one machine
  against: null         # another backend, or file.py:name of a loader, whose samples must match

watch:
  steps: null    # end the job after this many steps of training
  seconds: null  # or this long after its first batch
  function: null # file.py:name of a function that gives the batches, to time its calls
  every_s: 60    # between the lines on a running job; null: print none
  stall_s: 120   # after so long a wait for a batch, print where the rank and its workers are

scan:
  decode: true  # false reads only headers
  out: null     # the list for data.exclude; null: exclude.txt in the output folder

tune:
  budget_s: 600
  utilization: 0.95  # with a step, the cheapest setting that feeds it this well wins
  seconds: null      # a trial's window; null: 1 to 5 s, by the budget
  memory_mb: null    # for all ranks; null: 80% of what is free

baseline: null            # an earlier result.json: exit 4 if this run is slower
baseline_tolerance: 0.05  # the share by which it may be slower, beyond the noise

wandb:
  mode: auto  # online if a key is configured, else offline; or online, offline, disabled
  project: loader-harness
  entity: null
  group: null  # null: the sweep's folder

report:
  runs: null  # for task=report: a folder of results, or a list; null: outputs and harness-outputs
  out: null   # null: report.html in the output folder

hydra:
  callbacks:
    guard:
      _target_: harness.cli.main.StartGuard
  job:
    name: harness
    chdir: false
  run:
    dir: ${harness_outputs:}/${harness_run_name:}
  sweep:
    dir: ${harness_outputs:}/${harness_run_name:}
