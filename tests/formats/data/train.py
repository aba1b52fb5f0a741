"""A training script to watch."""

import time

from loaders import loader

batches = loader()
for _ in range(2):
    for _ in batches:
        time.sleep(0.01)
