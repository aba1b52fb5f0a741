"""`task=tune`: the settings that load fastest, or that feed a training step most cheaply.

`task` times the user's setting, lets `search` choose others to try, and has `confirmation` test
the winner afresh. `trials` runs them all within the budget, and `safety` reads their audits.
Under torchrun or srun, `agreement` makes every supervisor decide alike.
"""
