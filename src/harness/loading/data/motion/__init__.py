"""`data=motion`: tensors of varying length, as in text-to-motion training.

A JSON file lists records, each of which names a motion, its prompt's embedding and perhaps a
reference motion. `index` reads the records and their tensors, and `workload` makes batches of them.
"""
