"""Reading a video's frames by number, as upright RGB. `read_frames` is the entry point."""

from collections.abc import Iterator, Sequence
from itertools import product

import av
import numpy as np
from numpy.typing import NDArray

from harness.loading.media.orientation import Orientation
from harness.loading.media.source import MediaError
from harness.loading.media.video_file import VideoInfo
from harness.loading.media.video_scale import Scaler
from harness.loading.media.video_seek import decode_wanted
from harness.loading.media.view import Box, View
from harness.storage.location import Location

_LARGE_SIDE = 480


def read_frames(
    path: Location,
    info: VideoInfo,
    numbers: NDArray[np.int64],
    scaler: Scaler,
    size: tuple[int, int],
    views: Sequence[View] | None = None,
    out: NDArray[np.uint8] | None = None,
) -> NDArray[np.uint8]:
    """Decode the frames with these numbers to upright RGB, shaped [*numbers.shape, H, W, 3].

    `views` has one for each row of `numbers`. Each frame is decoded once, and scaled once for each
    view, however often it is asked for. `out` is the array to fill, in the place of a new one.
    """
    pixels = np.empty((*numbers.shape, *size, 3), np.uint8) if out is None else out
    slots = slots_by_frame(numbers)
    scalings = [stored_view(info, view) for view in views or [View()]]
    try:
        for number, frame in decode_wanted(path, info, sorted(slots)):
            if (
                scalings[0][1]
                and frame.height * frame.width != info.pixel_rows * info.pixel_columns
            ):
                raise MediaError(f"its frames change their size at frame {number}")
            scaled: dict[object, tuple[int, ...]] = {}
            for slot in slots[number]:
                orientation, box = scaling = scalings[slot[0] if views else 0]
                if scaled.setdefault(scaling, slot) == slot:
                    scaler.scale(frame, orientation, pixels[slot], box, info.transfer)
                else:
                    pixels[slot] = pixels[scaled[scaling]]
    except (av.FFmpegError, OSError) as error:
        raise MediaError(f"can't be decoded ({error.strerror})") from None
    return pixels


def slots_by_frame(numbers: NDArray[np.int64]) -> dict[int, list[tuple[int, ...]]]:
    """Return, for each frame number, the indices at which it stands in `numbers`."""
    slots: dict[int, list[tuple[int, ...]]] = {}
    places = product(*map(range, numbers.shape))
    for slot, number in zip(places, numbers.ravel().tolist(), strict=True):
        slots.setdefault(number, []).append(slot)
    return slots


def stored_view(info: VideoInfo, view: View) -> tuple[Orientation, Box | None]:
    """Return how to turn a stored frame for this view, and the box to cut out of it first."""
    orientation = Orientation(info.orientation)
    turning = orientation ^ Orientation.FLIP_X if view.flip else orientation
    if not view.crops:
        return turning, None
    box = view.box(info.height, info.width, crop_multiple(info.height, info.width))
    rows, columns = info.pixel_rows, info.pixel_columns
    if (rows, columns) != (info.height, info.width):
        top, height = (number * rows // info.height // 2 * 2 for number in box[::2])
        left, width = (number * columns // info.width // 2 * 2 for number in box[1::2])
        box = Box(top, left, max(1, height), max(1, width))
    return turning, box.as_stored(orientation, rows, columns)


def crop_multiple(height: int, width: int) -> int:
    """Return what the numbers of a crop of such a video are rounded to."""
    # Colour planes have half the size, and a large crop is halved again before it is scaled.
    return 4 if min(height, width) >= _LARGE_SIDE else 2


def all_frames(
    path: Location, info: VideoInfo, size: tuple[int, int]
) -> Iterator[tuple[int, NDArray[np.uint8]] | MediaError]:
    """Yield every frame with its number, as upright RGB of this size.

    At damage this yields the error, and goes on at the next keyframe. It raises only if the file
    can't be read.
    """
    scaler, start = Scaler(), 0
    while start < info.frames:
        try:
            for number, frame in decode_wanted(path, info, list(range(start, info.frames))):
                pixels = np.empty((*size, 3), np.uint8)
                scaler.scale(frame, Orientation(info.orientation), pixels, None, info.transfer)
                yield number, pixels
                start = number + 1
            return
        except MediaError as error:
            yield error
        except av.InvalidDataError as error:
            yield MediaError(f"can't be decoded ({error.strerror})")
        except (av.FFmpegError, OSError) as error:
            raise MediaError(f"can't be decoded ({error.strerror})") from None
        start = next((key for key in info.key_numbers if key > start), info.frames)
