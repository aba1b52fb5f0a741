"""`task=bench`: how fast a loader is, and why it is no faster.

In the supervisor, `task` runs the repeats through `timing.Benchmark`. In each rank's process,
`rank` opens the loader, `meter` times it, `step_alone` times the training step without it, and
`figures` computes the trial's rate. Back in the supervisor, `cache_state`, `caveats` and
`diagnosis` explain the figures, and `shared_cores` tells whether other programs got in the way.
"""
