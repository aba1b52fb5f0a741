"""The backends that use NVIDIA DALI, on the CPU or the GPU.

DALI does as much of the work as the workload allows. `planned_reader.open_dali` takes the first
backend that can read it:

    PlannedReader    DALI's own reader and operators do everything.
    StagedSource     Python reads, and DALI's operators decode and transform.
    ExternalSource   Python does everything, in DALI's worker processes.

Under `sampler=native`, sharded_reader.py is used instead, and DALI also chooses the order.
"""
