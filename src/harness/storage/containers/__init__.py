"""Reading tar, zip and Parquet files in place, as if together they were one folder.

A *shard* is one such file, and a *member* is a file or a row in it. `patterns` says which shards a
path means. `tar`, `zip` and `parquet` each scan one shard, `index` caches what they find, and
`path` reads members by it.
"""
