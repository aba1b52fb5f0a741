"""Generated motions: random walks of 30 to 210 frames, so that a few are out of range."""

import json
from pathlib import Path

import numpy as np

from harness.loading.data.motion.tensors import EMBEDDING_WIDTH, FEATURES
from harness.loading.workload import IndexContext
from harness.storage.cache import cached_folder

_MOTIONS = 256
_PROMPTS = 16


def sample_motions(split: str, context: IndexContext) -> Path:
    """Return the JSON file of this split's sample records, generating all on first use."""
    folder = context.cache_dir / "motion" / "samples-v1"
    return cached_folder(folder, _write_files, context.progress) / f"{split}.json"


def _write_files(folder: Path) -> None:
    random = np.random.default_rng(0)
    for number in range(_PROMPTS):
        embedding = random.normal(size=(random.integers(8, 120), EMBEDDING_WIDTH))
        np.save(folder / f"prompt-{number}.npy", embedding.astype(np.float16))
    train, test = [], []
    for number in range(_MOTIONS):
        walk = random.normal(0, 0.05, (random.integers(30, 211), FEATURES)).cumsum(axis=0)
        np.save(folder / f"motion-{number}.npy", walk.astype(np.float32))
        caption = f"random walk {number}"
        embedding_path = f"prompt-{number % _PROMPTS}.npy"
        paths = {"motion_path": f"motion-{number}.npy", "prompt_emb_path": embedding_path}
        train.append(paths | {"caption": caption})
        test.append({"prompt": caption, "global_id": number, "prompt_emb_path": embedding_path})
    for split, records in (("train", train), ("test", test[:64])):
        (folder / f"{split}.json").write_text(json.dumps(records, indent=1))
