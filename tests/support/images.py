"""Images whose content tells which they are, and which way is up."""

import io

import numpy as np
from PIL import Image

from harness import open_loader

# How a picture is stored so that this EXIF orientation stands it upright.
_STORED = {
    3: Image.Transpose.ROTATE_180,
    6: Image.Transpose.ROTATE_90,
    8: Image.Transpose.ROTATE_270,
}


def picture(tag, height=96, width=128):
    """Draw an image in which red grows downwards, green to the right, and blue is the tag."""
    down, across = np.meshgrid(
        np.linspace(0, 255, height), np.linspace(0, 255, width), indexing="ij"
    )
    return Image.fromarray(np.dstack([down, across, np.full_like(down, tag)]).astype(np.uint8))


def encoded(image, kind="JPEG", orientation=None):
    file, exif = io.BytesIO(), Image.Exif()
    if orientation:
        image, exif[0x0112] = image.transpose(_STORED[orientation]), orientation
    image.save(file, kind, quality=95, **({"exif": exif} if orientation else {}))
    return file.getvalue()


def write_files(folder, contents):
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def photos(count=21):
    """Return JPEGs in two classes, by their awkward names."""
    return {
        f"{'dog' if n % 2 else '猫'}/a+b {n:02}.JPG": encoded(picture(10 * n)) for n in range(count)
    }


def images(path, *overrides, **ranks):
    """Open a small image_folder loader."""
    defaults = "data=image_folder", "data.size=16", "batch_size=4", "backend.workers=1"
    device = [] if "backend=dali_gpu" in overrides else ["device=cpu"]
    return open_loader(*defaults, f"data.path={path}", *device, *overrides, **ranks)


def by_path(loader, field="image"):
    """Read an epoch, and return each sample's array by its file's path."""
    return {
        loader.describe(id_)["path"]: batch[field][row].cpu().numpy()
        for batch in loader
        for row, id_ in enumerate(batch["sample_id"].tolist())
        if id_ >= 0
    }
