"""Variable-length tensors, as in text-to-motion training."""
