"""The tutorial's data: generated 3-megapixel JPEGs, in a folder for each class."""

from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = "day", "night"
FOLDER = Path("harness-outputs/tutorial-photos")


def photo_files(count=192):
    """Return the photos' paths, with the classes in turn. The first call writes the files."""
    files = [FOLDER / CLASSES[number % 2] / f"{number:03}.jpg" for number in range(count)]
    for number, path in enumerate(files):
        if not path.exists():
            brightest = 255 if path.parent.name == "day" else 160
            patches = np.random.default_rng(number).integers(0, brightest, (30, 40, 3), np.uint8)
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(".part")
            Image.fromarray(patches).resize((2000, 1500), Image.NEAREST).save(draft, "JPEG")
            draft.rename(path)
    return files
