"""Decoding and resizing images: upright by EXIF, and RGB whatever the source."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from harness.loading.media.orientation import Orientation, upright_image
from harness.loading.media.source import MediaError, Source, open_source
from harness.system import usage

MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")
_EXIF_ORIENTATION = 0x0112
_BY_EXIF = {2: 2, 3: 6, 4: 4, 5: 1, 6: 3, 7: 7, 8: 5}  # to Orientation's flags
_REDUCTIONS = {
    8: cv2.IMREAD_REDUCED_COLOR_8,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    2: cv2.IMREAD_REDUCED_COLOR_2,
}
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}


class ImageInfo(NamedTuple):
    """What an image's header says."""

    height: int  # upright
    width: int
    orientation: Orientation
    plain: str | None  # "JPEG" or "PNG", if every decoder gives it the same colours and rotation


@contextmanager
def _opened(file: BinaryIO) -> Iterator[Image.Image]:
    """Open an image with Pillow, and turn any failure inside the block into a MediaError."""
    try:
        with Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise MediaError(f"has more than the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise MediaError(f"is not an image in one of {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise MediaError(f"is damaged ({error})") from None


def probe_image(source: Source) -> ImageInfo:
    """Read an image's header, without decoding its pixels."""
    with open_source(source) as file:
        return probe_opened(file)


def probe_opened(file: BinaryIO) -> ImageInfo:
    """Do as `probe_image` does, on a file that is already open."""
    with _opened(file) as image:
        # To look for a PNG's EXIF past its header, Pillow would decode it all.
        tagged = image.format != "PNG" or "exif" in image.info
        tag = image.getexif().get(_EXIF_ORIENTATION, 1) if tagged else 1
        orientation = Orientation(_BY_EXIF.get(tag, 0))
        width, height = image.size
        if Orientation.TRANSPOSE in orientation:
            width, height = height, width
        plain = image.mode in ("RGB", "L") and (image.format == "JPEG" or not tagged)
        return ImageInfo(height, width, orientation, image.format if plain else None)


def is_plain(data: bytes, info: ImageInfo) -> bool:
    """Return whether OpenCV or DALI may decode this image, given at least its last bytes.

    It must be whole: those decoders fill a file that is cut short with grey.
    """
    return info.plain is not None and data.rstrip(b"\0").endswith(_ENDINGS[info.plain])


def decode_image(data: bytes, info: ImageInfo, least_side: int | None = None) -> NDArray[np.uint8]:
    """Return the image as upright RGB, [H,W,3].

    Given `least_side`, a JPEG is decoded at a half, a quarter or an eighth of its size, as long as
    both its sides stay that long.
    """
    pixels = None
    if info.plain == "JPEG" and is_plain(data, info):
        flags = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
        max_factor = min(info.height, info.width) // least_side if least_side else 1
        flags |= next((flag for factor, flag in _REDUCTIONS.items() if factor <= max_factor), 0)
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if pixels is not None:
        cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, pixels)  # IMREAD_COLOR_RGB needs OpenCV 4.11
    else:
        with _opened(io.BytesIO(data)) as image:
            if image.mode.startswith("I;16"):  # Pillow would clip it to white
                pixels = np.dstack([(np.asarray(image) >> 8).astype(np.uint8)] * 3)
            else:
                pixels = np.array(image.convert("RGB"))
    return upright_image(pixels, info.orientation)


@usage.staged("transform")
def resize_image(image: NDArray[np.uint8], height: int, width: int) -> NDArray[np.uint8]:
    """Resize with an antialiased bilinear filter. The result is within a level of Pillow's."""
    if height >= image.shape[0] and width >= image.shape[1]:
        return np.asarray(cv2.resize(image, (width, height)), np.uint8)
    import torch  # its uint8 kernel is the fastest that widens the filter as it shrinks

    # With the batch axis added first, torch sees channels-last, and keeps it for the result.
    planes = torch.from_numpy(image).unsqueeze(0).permute(0, 3, 1, 2)
    scaled = torch.nn.functional.interpolate(
        planes, (height, width), mode="bilinear", antialias=True
    )
    return np.ascontiguousarray(scaled[0].permute(1, 2, 0).numpy())
