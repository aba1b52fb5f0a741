"""`data.layout`: a copy of videos or images in the cache, made once at the training resolution.

copy.py is what a workload uses. building.py makes the copy's files, shards.py defines them, and
formats.py has the ways in which they store frames.
"""
