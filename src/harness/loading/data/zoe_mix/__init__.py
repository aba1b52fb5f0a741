"""`data=zoe_mix`: a weighted mix of files of multimodal conversations."""
