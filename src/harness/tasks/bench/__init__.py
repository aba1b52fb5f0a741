"""`task=bench`: how fast a loader is, and why it is no faster.

In the supervisor, `task` runs the repeats, and `cache_state` prepares the page cache for each. In
each rank's process, `rank` opens the loader and `meter` times it. They only gather evidence:
`verdicts.trial_figures` computes each trial's figures, and `verdicts.speed` the diagnosis.
"""
