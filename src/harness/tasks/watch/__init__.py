"""`task=watch`: run a training command unchanged, and observe its loaders.

It has two sides, which meet only in the files that `files` defines:

1. In each of the job's processes, `adapters.startup` calls `attaching`. The hooks in `watcher`,
   `sources` and `named_function` keep a `LoaderLog` for each loader, and `probe` runs in workers.
2. In the supervisor, `task` runs the command, and `live` reports on it meanwhile.
   `figures` and `checks` turn those files into evidence, and put the verdicts on it into the
   result.
"""
