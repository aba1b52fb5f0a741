"""A weighted mix of files of multimodal conversations."""
