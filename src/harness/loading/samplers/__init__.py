"""Samplers: pure functions from a catalog, a sharding and an epoch to a plan.

choose.py builds the one that the settings name. A checkpoint is a position in a sampler's order,
so no order may ever change, not even by one id.
"""
