"""Decoding an ordinary JPEG into an array, at a reduced scale and only down to a given row.

This calls Pillow's libjpeg directly. `Image.open` would parse the header in Python, and
`np.array` would copy the pixels twice. Unlike OpenCV, Pillow prints none of libjpeg's warnings.
"""

import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_FRAMES = {0xC0, 0xC1, 0xC2}  # baseline, extended and progressive
_TABLES = {0xC4, 0xDB, 0xDD}  # Huffman codes, quantisation and the restart interval
_METADATA = {*range(0xE0, 0xF0), 0xFE}
_APP1, _APP2, _SCAN = 0xE1, 0xE2, 0xDA
_SEGMENT, _FRAME = struct.Struct(">BBH"), struct.Struct(">BHHB")
# A row's colour is interpolated from the next row of chroma, which may lie this much lower.
_CHROMA_ROWS = 4


class Frame(NamedTuple):
    """What a JPEG's frame header says."""

    height: int  # as stored
    width: int
    height_at: int  # the offset of the height in the file
    has_tags: bool  # EXIF, XMP or an index of several pictures, which take Pillow to read


def read_frame(data: bytes) -> Frame | None:
    """Return the frame header of an 8-bit colour or grey JPEG, or None for any other file.

    Anything irregular also gives None, because `decode` needs the very size that libjpeg finds.
    """
    if not data.startswith(b"\xff\xd8"):
        return None
    at, found, has_tags = 2, None, False
    while at + _SEGMENT.size + _FRAME.size <= len(data):
        lead, marker, length = _SEGMENT.unpack_from(data, at)
        if lead == marker == 0xFF:  # a fill byte
            at += 1
            continue
        if lead != 0xFF or length < 2:
            return None
        if marker == _SCAN:
            return Frame(*found, has_tags) if found else None
        if marker in _FRAMES and not found:
            bits, height, width, channels = _FRAME.unpack_from(data, at + 4)
            if bits != 8 or channels not in (1, 3) or not height or not width:
                return None
            found = height, width, at + 5
        elif marker in _METADATA:
            has_tags |= marker == _APP1 or (marker == _APP2 and data.startswith(b"MPF", at + 4))
        elif marker not in _TABLES:
            return None
        at += 2 + length
    return None


def decode(
    data: bytes, frame: Frame, factor: int, rows: int | None = None
) -> NDArray[np.uint8] | None:
    """Return the pixels as RGBX, [H,W,4], shrunk by 1, 2, 4 or 8, or None if libjpeg refuses them.

    Given `rows`, only so many rows of the shrunk picture are returned, and the header's height is
    lowered so that libjpeg stops there. It still reads the markers in the rest of the file, so it
    refuses a damaged file whichever rows are asked for.
    """
    height = frame.height if rows is None else min(frame.height, (rows + _CHROMA_ROWS) * factor)
    if height < frame.height:
        whole, at = memoryview(data), frame.height_at
        data = b"".join([whole[:at], height.to_bytes(2, "big"), whole[at + 2 :]])
    pixels = np.empty((-(-height // factor), -(-frame.width // factor), 4), np.uint8)
    pixels[-1, -1, 3] = 0
    image = Image.frombuffer("RGBX", pixels.shape[1::-1], pixels, "raw", "RGBX", 0, 1)
    image.readonly = 0  # so that Pillow writes into `pixels`, and not into a copy
    try:
        image.frombytes(data, "jpeg", "RGBX", "", factor, 0)
    except (ValueError, OSError):
        return None
    return pixels[:rows] if pixels[-1, -1, 3] else None  # libjpeg sets the fourth byte to 255
