"""The built-in workloads, one in each folder, and the code that they share.

A workload indexes its data, reads a chunk of sample ids into arrays, and collates batches.
"""
