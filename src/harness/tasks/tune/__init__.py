"""`task=tune`: the settings that load fastest, or that feed a training step most cheaply.

`task` times the user's setting, lets `search` choose others to try, and has `confirmation` test
the winner afresh. `trials` runs and audits them all within the budget.
"""
