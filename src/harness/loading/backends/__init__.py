"""Backends: the ways to carry out a plan. Each reads chunks into blocks, in the order given.

Start with interface.py. torch_loader.py and dali/ implement it.
"""
