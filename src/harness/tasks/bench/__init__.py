"""`task=bench`: how fast a loader is, and why it is no faster.

In the supervisor, `task` runs the repeats through `timing.Benchmark`. In each rank's process,
`rank` opens the loader, `meter` times it, `step_alone` times the training step without it, and
`figures` computes the trial's rate. Back in the supervisor, `cache_state`, `caveats` and
`shared_cores` say how far the figures can be trusted. `time_breakdown` says where the time went,
`diagnosis` names the bottleneck, and `advice` says what to change.
"""
