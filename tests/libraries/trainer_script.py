"""A transformers Trainer, on the data of loaders.py."""

import sys

from loaders import trainer

if __name__ == "__main__":
    trainer(sys.argv[1]).train()
