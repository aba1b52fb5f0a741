"""`task=watch`: run a training command unchanged, and observe its DataLoaders.

It has two sides, which meet only in the files that `files` defines:

1. In each of the job's processes, `adapters.startup` attaches `watcher` once torch is imported.
   That keeps a `LoaderLog` for each loader, and `probe` runs in its workers.
2. In the supervisor, `task` runs the command. `figures` and `checks` turn those files into
   evidence, and put the verdicts on it into the result.
"""
