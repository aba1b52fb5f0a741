"""Decoding video, images and audio on the CPU, for any workload.

A video is first probed (`video_probe`), which gives its frame count and keyframes. With those,
`video_decode.read_frames` seeks and decodes, and `video_scale` turns each frame into RGB.
"""
