"""Generated photographs: 1920×1440 JPEGs in four classes."""

from pathlib import Path

import cv2
import numpy as np

from harness.loading.data.bdd_video.samples import scene
from harness.loading.workload import IndexContext
from harness.storage.cache import cached_folder

_CLASSES = ("dawn", "day", "dusk", "night")
_SCENES, _COPIES = 16, 16


def sample_images(context: IndexContext) -> Path:
    """Return the folder of sample images, generating it on first use."""

    def fill(folder: Path) -> None:
        for number in range(_SCENES):
            context.progress.update("Generating sample images", number, _SCENES)
            label = number % len(_CLASSES)
            data = photograph(number, light=1 - label / 5)
            (folder / _CLASSES[label]).mkdir(exist_ok=True)
            for copy in range(_COPIES):
                (folder / _CLASSES[label] / f"{number:02}-{copy:02}.jpg").write_bytes(data)

    return cached_folder(context.cache_dir / "image_folder" / "samples-v1", fill, context.progress)


def photograph(seed: int, light: float = 1) -> bytes:
    """Return a generated JPEG. `light` scales its brightness."""
    pixels = cv2.convertScaleAbs(scene(np.random.default_rng(seed))[..., ::-1], alpha=light)
    large = cv2.resize(pixels, (1920, 1440))
    return cv2.imencode(".jpg", large, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()
