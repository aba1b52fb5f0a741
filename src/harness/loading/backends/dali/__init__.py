"""NVIDIA DALI, on the CPU or the GPU."""
