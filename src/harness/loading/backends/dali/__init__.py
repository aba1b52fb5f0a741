"""The backends that use NVIDIA DALI, on the CPU or the GPU.

DALI does as much of the work as the workload allows. choose.py takes the first that can:

    planned_reader.py    DALI's own reader and operators do everything.
    staged_source.py     Python reads, and DALI's operators decode and transform.
    external_source.py   Python does everything, in DALI's worker processes.

Under `sampler=native`, sharded_reader.py is used instead, and DALI also chooses the order.
"""
