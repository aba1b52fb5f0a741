"""`task=watch`: run a training command unchanged, and observe its DataLoaders.

It has two sides, which meet only in the files that files.py defines:

1. In each of the job's processes, adapters/startup attaches watcher.py once torch is
   imported. That keeps a `LoaderLog` for each loader, and probe.py runs in its workers.
2. task.py runs the command, through command.py. It makes the result from those files, with
   figures.py, checks.py and trace.py.
"""
