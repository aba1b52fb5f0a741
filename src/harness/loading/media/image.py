"""Decoding and resizing images: upright by EXIF, and RGB whatever the source.

Pillow may refuse an image for its metadata although the pixels are sound, so the metadata can be
stripped.
"""

import io
import struct
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any, BinaryIO, NamedTuple, TypeVar

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from harness.loading.media import jpeg
from harness.loading.media.source import MediaError, Source, open_source
from harness.loading.media.view import Box, Orientation, View, upright_image
from harness.system import usage

MAX_PIXELS = 80_000_000
# A fixed list keeps sample ids independent of Pillow's version. Pillow can't read the formats
# from .heic on, which are listed so that their files are reported as bad.
EXTENSIONS = (
    ".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".ppm", ".jpe",
    ".jfif", ".jif", ".pjpeg", ".mpo", ".apng", ".avifs", ".pgm", ".pbm", ".pnm", ".pfm", ".dib",
    ".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx", ".tga", ".icb", ".vda", ".vst", ".pcx", ".dcx",
    ".qoi", ".psd", ".dds", ".blp", ".ico", ".icns", ".cur", ".sgi", ".rgb", ".rgba", ".bw", ".ras",
    ".xbm", ".xpm", ".im", ".msp", ".pcd", ".pxr", ".gbr", ".fits", ".fit", ".fli", ".flc", ".ftc",
    ".ftu", ".heic", ".heif", ".hif", ".jxl", ".jxr", ".pam", ".exr", ".hdr", ".dcm", ".svg",
    ".eps", ".wmf", ".emf", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2",
)  # fmt: skip
_COMMON_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")
# Pillow has no decoder of its own for these. For EPS it would run the file in Ghostscript.
_REFUSED_FORMATS = ("EPS", "IPTC", "WMF", "MPEG", "HDF5", "GRIB", "BUFR")
_EXIF_ORIENTATION = 0x0112
_BY_EXIF = {2: 2, 3: 6, 4: 4, 5: 1, 6: 3, 7: 7, 8: 5}  # to Orientation's flags
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_PNG_TAGS = {"exif", "Raw profile type exif", "XML:com.adobe.xmp"}
_LONGEST_EXIF = 1 << 16
_PILLOWS_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    struct.error,
    TypeError,
    LookupError,
    RuntimeError,
    ArithmeticError,
    AssertionError,
)
LOSES_TRANSPARENCY = (
    "Transparency is dropped, which shows whatever colour lies under it, often black. If that "
    "hides your pictures, flatten them onto a background first."
)
T = TypeVar("T")

# We do without such metadata, and a loader prints nothing.
warnings.filterwarnings("ignore", "(Possibly )?corrupt EXIF|Metadata Warning", module="PIL")


class ImageInfo(NamedTuple):
    """What an image's header says."""

    height: int  # upright
    width: int
    orientation: Orientation
    plain: str | None  # "JPEG" or "PNG", if every decoder gives it the same colours and rotation
    has_alpha: bool = False


@cache
def _formats() -> tuple[str, ...]:
    """Return the formats that Pillow may try, with the common ones first."""
    Image.init()
    others = [name for name in Image.ID if name not in (*_COMMON_FORMATS, *_REFUSED_FORMATS)]
    return (*_COMMON_FORMATS, *others)


def _with_image(file: BinaryIO, use: Callable[[Image.Image], T]) -> tuple[T, bool]:
    """Return what `use` makes of the image, and whether its metadata had to be removed for that."""

    def attempt(file: BinaryIO) -> T:
        try:
            with Image.open(file, formats=_formats()) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                return use(image)
        except Image.DecompressionBombError:
            raise MediaError(f"has more than the limit of {MAX_PIXELS:,} pixels") from None
        except UnidentifiedImageError:
            raise MediaError(
                "is not an image that Pillow can read. If it is a picture, save it as JPEG or PNG"
            ) from None
        except _PILLOWS_ERRORS as error:
            raise MediaError(f"is damaged ({error})") from None

    try:
        return attempt(file), False
    except MediaError:
        file.seek(0)
        if not file.read(2).startswith((b"\x89P", b"\xff\xd8")):
            raise
        file.seek(0)
        return attempt(io.BytesIO(without_metadata(file.read()))), True


def probe_image(source: Source) -> ImageInfo:
    """Read an image's header, without decoding its pixels."""
    frame = jpeg.read_frame(source) if isinstance(source, bytes) else None
    if frame and not frame.has_tags and frame.height * frame.width <= MAX_PIXELS:
        return ImageInfo(frame.height, frame.width, Orientation.UPRIGHT, "JPEG")
    with open_source(source) as file:
        return probe_opened(file)


def probe_opened(file: BinaryIO) -> ImageInfo:
    """Do as `probe_image` does, on a file that is already open."""
    may_end_in_exif = False
    if file.read(4) == b"\x89PNG":
        file.seek(max(0, file.seek(0, io.SEEK_END) - _LONGEST_EXIF))
        may_end_in_exif = b"eXIf" in file.read()
    file.seek(0)
    info, was_stripped = _with_image(file, partial(_read_header, may_end_in_exif))
    return info._replace(plain=None) if was_stripped else info


def _read_header(may_end_in_exif: bool, image: Any) -> ImageInfo:
    is_plain = image.mode in ("RGB", "L") and image.format in _ENDINGS
    tag = 1
    # To look for a PNG's EXIF past its header, Pillow would decode it all.
    if image.format != "PNG" or may_end_in_exif or image.info.keys() & _PNG_TAGS:
        try:
            tag = image.getexif().get(_EXIF_ORIENTATION, 1)
        except _PILLOWS_ERRORS:
            is_plain = False
        # Other decoders look only at a JPEG's EXIF, while Pillow also looks at XMP.
        is_plain &= image.format == "JPEG" and not (tag != 1 and "xmp" in image.info)
    orientation = Orientation(_BY_EXIF.get(tag, 0))
    # Some versions of Pillow give a TIFF's upright size, and some its stored size.
    width, height = (image.tag_v2[256], image.tag_v2[257]) if image.format == "TIFF" else image.size
    if Orientation.TRANSPOSE in orientation:
        width, height = height, width
    has_alpha = image.has_transparency_data
    plain = image.format if is_plain and not has_alpha else None
    return ImageInfo(height, width, orientation, plain, has_alpha)


def is_plain(data: bytes, info: ImageInfo) -> bool:
    """Return whether DALI or `jpeg.decode` may decode this image, given at least its last bytes.

    It must be whole: DALI fills a truncated file with grey, and a crop may end above the cut.
    """
    return info.plain is not None and data.rstrip(b"\0").endswith(_ENDINGS[info.plain])


def decode_image(
    data: bytes,
    info: ImageInfo,
    least_side: int | None = None,
    warn: Callable[[str], None] | None = None,
) -> NDArray[np.uint8]:
    """Return the image as upright RGB, [H,W,3].

    Given `least_side`, a JPEG is decoded at a half, a quarter or an eighth of its size, as long as
    both its sides stay that long. `warn` is told if the image loses its transparency.
    """
    if frame := _plain_frame(data, info):
        pixels = jpeg.decode(data, frame, _reduction(info, least_side))
        if pixels is not None:
            return upright_image(cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB), info.orientation)

    def decode(image: Image.Image) -> NDArray[np.uint8]:
        # Pillow stands a TIFF upright by itself as it loads it, and no other format.
        orientation = Orientation.UPRIGHT if image.format == "TIFF" else info.orientation
        if image.mode.startswith(("I", "F")):
            return upright_image(np.dstack([_to_8_bits(image)] * 3), orientation)
        if info.has_alpha:
            image = image.convert("RGBA")
            if warn and np.asarray(image.getchannel("A")).min() < 255:
                warn(LOSES_TRANSPARENCY)
        return upright_image(np.array(image.convert("RGB")), orientation)

    return _with_image(io.BytesIO(data), decode)[0]


def decode_view(
    data: bytes, info: ImageInfo, view: View, out: NDArray[np.uint8], warn: Callable[[str], None]
) -> None:
    """Write the view's crop of an image into `out`, a square of RGB, resized and flipped.

    A JPEG is decoded at the smallest scale that leaves the crop as large as `out`, and only down
    to the crop's last row.
    """
    size, box = len(out), view.box(info.height, info.width)
    part = None
    if frame := _plain_frame(data, info):
        least_side = -(-size * min(info.height, info.width) // min(box.height, box.width))
        factor = _reduction(info, least_side)
        height, width = -(-info.height // factor), -(-info.width // factor)
        scaled = _scaled(box, info, height, width) if view.crops else Box(0, 0, height, width)
        stored = scaled.as_stored(info.orientation, height, width)
        pixels = jpeg.decode(data, frame, factor, rows=stored.top + stored.height)
        if pixels is not None:
            part = upright_image(stored.cut(pixels), info.orientation)
    if part is None:
        pixels = decode_image(data, info, warn=warn)
        part = box.cut(pixels) if view.crops else pixels
    image = resize_image(np.ascontiguousarray(part), size, size)
    if view.flip:
        image = upright_image(image, Orientation.FLIP_X)
    if image.shape == out.shape:
        out[:] = image
    else:
        cv2.cvtColor(image, cv2.COLOR_RGBA2RGB, out)


def _plain_frame(data: bytes, info: ImageInfo) -> jpeg.Frame | None:
    """Return the frame header of a JPEG that `jpeg.decode` may decode, or else None."""
    frame = jpeg.read_frame(data) if info.plain == "JPEG" and is_plain(data, info) else None
    # `info` has passed the limit on pixels, but may be of an earlier version of the file.
    is_same = frame and sorted(frame[:2]) == sorted(info[:2])
    return frame if is_same else None


def _reduction(info: ImageInfo, least_side: int | None) -> int:
    """Return the largest factor by which a JPEG can shrink while both its sides stay this long."""
    most = min(info.height, info.width) // least_side if least_side else 1
    return next((factor for factor in (8, 4, 2) if factor <= most), 1)


def _scaled(square: Box, info: ImageInfo, height: int, width: int) -> Box:
    """Return where a square of the image lies once the image has this height and width."""
    top, left, side = (round(number * (height / info.height)) for number in square[:3])
    top, left, side = min(top, height - 1), min(left, width - 1), max(1, side)
    return Box(top, left, min(side, height - top), min(side, width - left))


def _to_8_bits(image: Image.Image) -> NDArray[np.uint8]:
    """Scale a deep grey image, which Pillow's own conversion would clip."""
    values = np.asarray(image)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return np.asarray(values >> 8).astype(np.uint8)
    least, greatest = values.min(), values.max()
    if not 0 <= least <= greatest <= 255:
        raise MediaError(
            f"has values from {least:g} to {greatest:g}, and does not say which is white. Save it "
            "with 8 or 16 bits, or as floats from 0 to 1"
        )
    is_fraction = image.mode == "F" and greatest <= 1
    return np.asarray(np.rint(values * 255) if is_fraction else values).astype(np.uint8)


@usage.staged("transform")
def resize_image(image: NDArray[np.uint8], height: int, width: int) -> NDArray[np.uint8]:
    """Resize with an antialiased bilinear filter. The result is within a level of Pillow's."""
    if height >= image.shape[0] and width >= image.shape[1]:
        return np.asarray(cv2.resize(image, (width, height)), np.uint8)
    import torch  # its uint8 kernel is the fastest that widens the filter as it shrinks

    # With the batch axis added first, torch sees channels-last, and keeps it for the result.
    planes = torch.from_numpy(image.reshape(1, *image.shape).transpose(0, 3, 1, 2))
    scaled = torch.nn.functional.interpolate(
        planes, (height, width), mode="bilinear", antialias=True
    )
    return np.ascontiguousarray(scaled.numpy()[0].transpose(1, 2, 0))


_PNG = b"\x89PNG\r\n\x1a\n"
_JPEG_METADATA = {*range(0xE1, 0xEE), 0xEF, 0xFE}  # APP14 stays, since it names the colour space
_JPEG_SCAN = 0xDA


def without_metadata(data: bytes) -> bytes:
    """Return a PNG or JPEG file with only what its pixels need. Any other is returned as it is."""
    if data.startswith(_PNG):
        parts, at = [_PNG], len(_PNG)
        while at < len(data):
            end = at + 12 + int.from_bytes(data[at : at + 4], "big")
            kind = data[at + 4 : at + 8]
            if kind[:1].isupper() or kind == b"tRNS":  # a capital marks an essential chunk
                parts.append(data[at:end])
            at = end
        return b"".join(parts)
    if data.startswith(b"\xff\xd8"):
        parts, at = [data[:2]], 2
        while at + 4 <= len(data) and data[at] == 0xFF and data[at + 1] != _JPEG_SCAN:
            end = at + 2 + int.from_bytes(data[at + 2 : at + 4], "big")
            if data[at + 1] not in _JPEG_METADATA:
                parts.append(data[at:end])
            at = end
        return b"".join([*parts, data[at:]])
    return data
