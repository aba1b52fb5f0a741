"""`task=audit`: whether a loader delivers every sample once, shuffles and resumes.

An audit has two halves, which meet only in `Evidence` (evidence.py):

1. gather/ runs loaders. It writes what each rank received in each epoch to an `EpochLog`
   (epoch_log.py), and works out what an epoch should hold (expected.py).
2. judge.py passes the evidence to each module in checks/, and adds their findings up to a
   verdict. It runs no loader, so a check can be tested on logs that a test wrote.

task.py starts the ranks, and rank.py joins the two halves in them. timed_epoch.py is the light
audit of `task=bench`. Lost and repeated samples are counted in coverage.py.
"""
