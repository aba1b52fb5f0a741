"""`data=bdd_video`: a folder of videos, cut into clips.

`index` probes the files, `clips` numbers their clips, and `workload` puts the two together. A clip
is decoded in one of two places: by PyAV in `VideoClips.read`, or by DALI in `dali_graphs`.
"""
