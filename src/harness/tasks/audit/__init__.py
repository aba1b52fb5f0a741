"""`task=audit`: gathers evidence on whether a loader delivers each sample, shuffles and resumes.

task.py starts the ranks. In each, rank.py runs two epochs (recording.py), resumes the loader
(resume.py), reads suspect samples again (swaps.py), and compares it with `audit.against`
(backends.py, other_loader.py). verdicts/judge.py draws the conclusions.
"""
