"""Joins a workload, a sampler and a backend into a loader to train with."""
