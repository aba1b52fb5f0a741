# Hydra's own sweeper stops at the first lost job, can't resume, and gives every job one launcher.
_target_: hydra_plugins.loader_harness_sweeper.HarnessSweeper
params: null
