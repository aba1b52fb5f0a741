"""The causes that lie in a loader's code, which the sampled stacks show."""

import math
import re
import statistics
from collections.abc import Callable
from dataclasses import replace

from harness.evidence.profile import Decoded, Resized
from harness.report.formatting import figure
from harness.verdicts.cause_evidence import Evidence, Found, at
from harness.verdicts.profile import (
    COLLATE,
    COLLECTION,
    DECODE,
    READ,
    Spot,
    by_line,
    by_row,
    place_of,
)

_NOTABLE_SHARE = 0.25  # of a sample's time
_LARGE_BATCH_BYTES, _MANY_ARRAYS = 4 * 10**6, 32
_SHRINK_FACTOR = 4  # in pixels; a smaller excess is no waste
# Decoding a byte of a JPEG takes as long as making this many pixels. The bytes must all be decoded
# at any scale, while the pixels' time falls to this share.
_PIXELS_PER_BYTE = {"OpenCV": 4, "Pillow": 2.5}
_PIXEL_TIME_AT_SCALE = {2: 0.4, 4: 0.2, 8: 0.07}
_WHOLE_PICTURE_CALLS = {"resize", "convert", "crop", "copy", "cvtColor", "interpolate", "reduce"}
_GPU_WAITS = {"to", "cuda", "cpu", "item", "synchronize"}
_ROW_FILES = ("datasets/formatting/", "datasets/arrow_dataset.py", "datasets/table.py")
_MAKING_LISTS = {"to_pydict", "to_pylist", "as_py"}
_MAKING_ARRAYS = {"tensor", "as_tensor", "array", "asarray", "LongTensor", "FloatTensor"}
_ROW_TIME_SAVED = 0.8  # by whole arrays, or by reading in batches
_TO_FLOAT = re.compile(r"(?i)to_?tensor|normali[sz]e|dtype|\.float\(|astype\(|/=? ?255")


def _takes(e: Evidence, spots: list[Spot]) -> str:
    sample_ms = e.loop.work_ms
    ms = e.share_of(spots) * sample_ms
    return f"{figure(ms)} of a sample's {figure(sample_ms)} ms{at(place_of(spots))}"


def _spots(e: Evidence, test: Callable[[Spot], object]) -> list[Spot]:
    return [spot for spot in e.steady_spots if test(spot)]


def _shrunk_pictures(e: Evidence) -> tuple[Decoded, Resized] | None:
    """Return a costly picture and its mildest resizing, if only few of its pixels are kept.

    A crop that is not resized keeps the picture's resolution, so decoding less would change it.
    """
    profile = e.code.profile
    decoded, followed = profile.costly_picture, profile.followed_picture
    if decoded is None or followed is None:
        return None
    factor = decoded.width / followed.width
    resizings = [
        each._replace(width=round(each.width * factor), height=round(each.height * factor))
        for each in profile.resized
    ]
    shrinking = [each for each in resizings if _excess(each) >= _SHRINK_FACTOR]
    whole, resized = {each[1:3] for each in profile.decoded}, {each[:2] for each in profile.resized}
    keeps_crop = any(crop[:2] in whole and crop[2:] not in resized for crop in profile.cropped)
    if not shrinking or keeps_crop or profile.kept_pixels > 2 * max(map(_kept, shrinking)):
        return None
    return decoded, min(shrinking, key=_excess)


def _excess(resized: Resized) -> float:
    return resized.width * resized.height / max(1, _kept(resized))


def _kept(resized: Resized) -> int:
    return resized.new_width * resized.new_height


def large_images(e: Evidence) -> Found | None:
    if not e.loader.runs_user_code:
        return _built_in_decoding(e, "jpeg") if not e.loader.is_video else None
    if not (pictures := _shrunk_pictures(e)):
        return None
    decoded, resized = pictures
    decoding = _spots(e, lambda spot: spot.row == DECODE and not spot.is_converting)
    at_full_size = _spots(e, lambda spot: spot not in decoding and _is_at_full_size(spot))
    if e.share_of(decoding + at_full_size) < _NOTABLE_SHARE or not decoding:
        return None
    # Twice the size that is kept leaves room for a crop, and for the resizing to be smooth.
    side = 2 * min(resized.new_width, resized.new_height)
    side = max(side, math.ceil(min(decoded.width, decoded.height) / math.sqrt(_excess(resized))))
    excess = min(decoded.width, decoded.height) / side
    takes = _takes(e, _spots(e, lambda spot: spot.row == DECODE))
    evidence = (
        f"Decoding takes {takes}. You decode {decoded.width}×{decoded.height} and "
        f"keep {resized.new_width}×{resized.new_height}."
    )
    scale = max((each for each in _PIXEL_TIME_AT_SCALE if each <= excess), default=None)
    if (
        scale
        and decoded.file_bytes
        and (scaled := _scaled_decoding(decoded, decoding, side, scale))
    ):
        pixels, entropy = (
            decoded.width * decoded.height,
            _PIXELS_PER_BYTE[decoded.library] * decoded.file_bytes,
        )
        saved = (1 - _PIXEL_TIME_AT_SCALE[scale]) * pixels / (pixels + entropy)
        (cure, code), shrunk = scaled, 1 - 1 / scale**2
    else:
        if excess < 2 and _excess(resized) > 3 * excess**2:  # a little more than is kept must do
            side, excess = 4 * side // 7, excess * 7 / 4
        cure = f"Store copies of the pictures with a shorter side of {side}, and read those."
        code, saved = None, 1 - 1 / excess**2
        shrunk = saved
    # Resizing also has a cost that depends on the size which it makes.
    loop = e.loop_without((decoding, saved), (at_full_size, 0.97 * shrunk))
    cure += " Labels in pixels, such as boxes, must be scaled too."
    return Found(evidence, cure, e.loop.gain(loop), place_of(decoding), code)


def _is_at_full_size(spot: Spot) -> bool:
    names = {spot.stack.callee, *(f.function.rpartition(".")[2] for f in spot.stack.frames)}
    is_resizing = spot.row in (None, DECODE) or re.search("Resize|Scale|MaxSize|Crop", spot.row)
    return bool(names & _WHOLE_PICTURE_CALLS and is_resizing)


def _scaled_decoding(
    decoded: Decoded, spots: list[Spot], side: int, scale: int
) -> tuple[str, str] | None:
    """Return the cure of decoding a JPEG at a smaller scale, if the user's code can ask for it."""
    line, draft = by_line(spots).most_common(1), f'image.draft("RGB", ({side}, {side}))'
    if not decoded.is_jpeg or not line:
        return None
    if any(spot.is_in("torchvision/datasets/folder.py") for spot in spots):
        return (
            "Give ImageFolder a loader that calls draft(), to decode at a smaller scale.",
            f"def loader(path):\n    image = PIL.Image.open(path)\n    {draft}\n"
            '    return image.convert("RGB")\nImageFolder(..., loader=loader)',
        )
    if line[0][0].owner != "user" or not any(_calls_decoder(spot) for spot in spots):
        return None
    if decoded.library == "Pillow":
        return "Call draft() right after Image.open, to decode at a smaller scale.", draft
    if decoded.library == "OpenCV":
        flag = f"cv2.IMREAD_REDUCED_COLOR_{scale}"
        return f"Decode at a smaller scale, with {flag}.", f"cv2.imread(path, {flag})"
    return None


def _calls_decoder(spot: Spot) -> bool:
    """Say whether the user's code opens the picture, and no library's dataset below it."""
    below = spot.stack.frames[spot.stack.frames.index(spot.line) + 1 :] if spot.line else ()
    return not any(
        f.function.endswith(("__getitem__", "__iter__", "decode_example")) for f in below
    )


def video_seeking(e: Evidence) -> Found | None:
    if not e.loader.runs_user_code:
        return _built_in_decoding(e, "h264") if e.loader.is_video else None
    spots = _spots(e, lambda spot: spot.is_video)
    if e.share_of(spots) < _NOTABLE_SHARE:
        return None
    return Found(
        f"Opening, seeking and decoding a video takes {_takes(e, spots)}.",
        "Decode each video once, and store its frames at the size that you train on. This sweep "
        "shows what each way of storing them gains.",
        e.loop.gain(e.loop_without((spots, 0.97))),
        place_of(spots),
        "harness --multirun data.path=VIDEOS data.layout=source,h264,jpeg,raw",
        condition="With the frames stored as arrays",
    )


def _built_in_decoding(e: Evidence, first_layout: str) -> Found | None:
    """Advise a layout for a built-in workload. Its gain depends on the files, so measure it."""
    decode_ms, layout = e.times.worker_ms[DECODE], e.loader.layout
    if layout in (None, "raw") or decode_ms < e.loop.work_ms / 2:
        return None
    layouts = ["source", "h264", "jpeg", "raw"]
    later = layouts[max(layouts.index(first_layout), layouts.index(layout or "") + 1) :]
    may_use_gpu = (
        e.loader.device == "cuda" and e.loader.backend != "dali_gpu" and layout == "source"
    )
    gain = e.loop.gain(e.loop.without(decode_ms / 2))
    return Found(
        f"Decoding takes {figure(decode_ms)} of a sample's {figure(e.loop.work_ms)} ms.",
        "Decode less, from a copy at the size that you keep: compare the layouts with --multirun "
        f"data.layout={','.join([layout or '', *later])}"
        f"{', or decode on the GPU with backend=dali_gpu' if may_use_gpu else ''}.",
        None,
        rank=0.8 * gain,
    )


def _is_formatting(spot: Spot) -> bool:
    frames = spot.stack.frames
    calls_user = any(
        frame.owner == "user" and any(f.file.startswith(_ROW_FILES) for f in frames[:depth])
        for depth, frame in enumerate(frames)
    )
    return spot.is_in(*_ROW_FILES) and spot.row is None and not calls_user


def _row_spots(e: Evidence) -> tuple[list[Spot], bool]:
    """Return the time that goes to Hugging Face's rows, and whether they become Python lists."""
    spots = _spots(e, _is_formatting)
    as_lists = [spot for spot in spots if spot.stack.callee in _MAKING_LISTS]
    if e.share_of(as_lists) > e.share_of(spots) / 3:  # they must then be turned back into arrays
        others = _spots(e, lambda spot: not _is_formatting(spot))
        return spots + [
            s for s in others if s.is_default_collate or s.stack.callee in _MAKING_ARRAYS
        ], True
    functions = {frame.function for spot in spots for frame in spot.stack.frames}
    is_batched = any(name.endswith("__getitems__") for name in functions)
    return [] if is_batched else spots, False


def row_formatting(e: Evidence) -> Found | None:
    spots, makes_lists = _row_spots(e)
    if e.share_of(spots) < _NOTABLE_SHARE:
        return None
    if makes_lists:
        evidence = f"Turning Hugging Face rows into Python lists and back takes {_takes(e, spots)}."
        cure, code = "Ask the dataset for arrays.", 'dataset = dataset.with_format("numpy")'
    else:
        evidence = f"Reading Hugging Face rows one by one takes {_takes(e, spots)}."
        cure = "Read each batch's rows in one call."
        code = "def __getitems__(self, indices): return self.dataset.__getitems__(indices)"
    gain = e.loop.gain(e.loop_without((spots, _ROW_TIME_SAVED)))
    return Found(evidence, cure, gain, place_of(spots), code)


def _is_sending(spot: Spot) -> bool:
    """Say whether this copies samples into the batch that goes to the training process."""
    return spot.row == COLLATE and (
        spot.is_default_collate or spot.stack.callee in ("stack", "cat")
    )


def slow_collate(e: Evidence) -> Found | None:
    is_large = any(
        batch.bytes >= _LARGE_BATCH_BYTES or (batch.arrays >= _MANY_ARRAYS and e.workers)
        for batch in e.code.profile.batches
    )
    spots = _spots(e, lambda spot: spot.row == COLLATE and not (is_large and _is_sending(spot)))
    if e.share_of(spots) < 1.5 * _NOTABLE_SHARE or row_formatting(e):
        return None
    cure = "Make the collate function work on whole arrays, or do its work once beforehand."
    if e.share_of([spot for spot in spots if spot.is_default_collate]) > e.share_of(spots) / 2:
        cure = "Return a few arrays for each sample: torch collates a list item by item."
    return Found(
        f"Collating takes {_takes(e, spots)}.",
        cure,
        e.loop.gain(e.loop_without((spots, 0.97))),
        place_of(spots),
        condition="If it took almost no time",
    )


def large_batches(e: Evidence) -> Found | None:
    if not (batches := e.code.profile.batches):
        return None
    loop, batch = e.loop, statistics.median_low(batches)
    sending = _spots(e, _is_sending)
    # The time for which a finished batch is on its way is in no worker's timers.
    handover_ms = e.times.handover_ms - loop.receiving_ms
    on_way_ms = max(0, min(handover_ms, loop.unexplained_ms - loop.fixed_ms))
    has_many = batch.arrays >= _MANY_ARRAYS and e.workers
    if batch.bytes >= _LARGE_BATCH_BYTES and batch.bytes_as_uint8 <= 0.6 * batch.bytes:
        saved = 1 - batch.bytes_as_uint8 / batch.bytes
        cure = "Send uint8, and convert and normalise on the GPU."
        code: str | None = "images = images.cuda(non_blocking=True).float().div_(255)"
        converting = _spots(e, lambda spot: spot.row != COLLATE and _converts(e, spot))
    elif has_many:
        saved, code, converting = 0.8, None, []
        cure = "Return a few large tensors for each sample, in place of many small ones."
    else:
        return None
    sending_ms = e.share_of(sending) * loop.work_ms / max(1, min(loop.workers, loop.cores))
    share = (sending_ms + loop.receiving_ms + on_way_ms) / (loop.measured_ms - loop.step_ms)
    if share < _NOTABLE_SHARE:
        return None
    lighter = e.loop_without((sending, saved), (converting, 0.9))
    lighter = replace(lighter, receiving_ms=(1 - saved) * loop.receiving_ms)
    what = f"of {batch.dtype}" if code else f"in {batch.arrays:,} tensors"
    return Found(
        f"Each batch is {figure(batch.bytes / 1e6)} MB {what}, and sending it takes "
        f"{min(1, share):.0%} of the wait.",
        cure,
        loop.gain(lighter, saved * on_way_ms),
        code=code,
    )


def _converts(e: Evidence, spot: Spot) -> bool:
    text = e.code.profile.source.get((spot.line.path, spot.line.line), "") if spot.line else ""
    return spot.row not in (READ, DECODE) and bool(_TO_FLOAT.search(spot.row or text))


def garbage_collection(e: Evidence) -> Found | None:
    spots = _spots(e, lambda spot: spot.row == COLLECTION)
    if e.share_of(spots) < _NOTABLE_SHARE / 2:
        return None
    return Found(
        f"Python's garbage collector takes {_takes(e, spots)}, in long passes over old objects.",
        "Call gc.freeze() once the dataset is built, before the loader is iterated.",
        e.loop.gain(e.loop_without((spots, 1))),
        place_of(spots),
        "gc.collect(); gc.freeze()",
    )


def slow_code(e: Evidence) -> Found | None:
    """Name the slowest transform or line whose time no other cause explains."""
    explained = {COLLATE, COLLECTION, *([DECODE] if large_images(e) else [])}
    spots = _spots(e, lambda s: s.row not in explained and not (s.row == READ and s.is_blocked))
    of_rows = set(_row_spots(e)[0]) if row_formatting(e) else set()
    spots = [spot for spot in spots if not spot.is_video and spot not in of_rows]
    if e.loader.device == "cuda" and not e.workers:  # these may only wait for the GPU's own work
        spots = [spot for spot in spots if spot.stack.callee not in _GPU_WAITS]
    if DECODE in explained:
        spots = [spot for spot in spots if not _is_at_full_size(spot)]
    candidates = [(name, [s for s in spots if s.row == name]) for name in by_row(spots)]
    outside = [spot for spot in spots if spot.row is None]
    candidates += [
        ("", [s for s in outside if s.line and s.line[:2] == line[:2]]) for line in by_line(outside)
    ]
    name, slowest = max(candidates, key=lambda pair: e.share_of(pair[1]), default=("", []))
    if e.share_of(slowest) < _NOTABLE_SHARE or not place_of(slowest):
        return None
    subject = {"": "One line", READ: "Reading", DECODE: "Decoding"}.get(name, name)
    evidence = f"{subject} takes {_takes(e, slowest)}."
    if shrunk := _shrinking_first(e, name, slowest):
        return shrunk._replace(evidence=f"{evidence} {shrunk.evidence}")
    cure = "Make it cheaper, compute it once beforehand, or move it to the GPU."
    if name == DECODE:
        cure = "Decode once and keep arrays, or decode on the GPU."
    return Found(
        evidence,
        cure,
        e.loop.gain(e.loop_without((slowest, 1))),
        place_of(slowest),
        condition="If it took no time",
        # No one knows how much cheaper it can be made, so it is ranked as if halved.
        rank=0.9 * e.loop.gain(e.loop_without((slowest, 0.5))) + 0.15,
    )


def _shrinking_first(e: Evidence, name: str, spots: list[Spot]) -> Found | None:
    """Advise resizing before a transform that runs on far more pixels than a later one keeps."""
    given, made = e.code.profile.sizes.get(name, (None, None))
    numbers = set(map(int, re.findall(r"(?<![a-z\d])\d+", given or "")))
    if not given or given != made:
        return None
    for resized in e.code.profile.resized:
        fits = resized.width <= max(numbers) and _kept(resized) * _SHRINK_FACTOR <= _pixels(numbers)
        if fits and _excess(resized) >= 2 and not any(map(_is_at_full_size, spots)):
            return Found(
                f"It runs on {given}, and you keep {resized.new_width}×{resized.new_height}.",
                f"Shrink first: move {name} after the resizing, and scale any radius to match.",
                e.loop.gain(e.loop_without((spots, 1 - _kept(resized) / _pixels(numbers)))),
                place_of(spots),
            )
    return None


def _pixels(sides: set[int]) -> int:
    """Return the pixels of a picture, from the numbers in its size. Small ones are channels."""
    long = sorted(side for side in sides if side > 4) or [1]
    return long[-1] * long[max(0, len(long) - 2)]


RULES: list[Callable[[Evidence], Found | None]] = [
    large_images,
    video_seeking,
    row_formatting,
    large_batches,
    slow_collate,
    garbage_collection,
    slow_code,
]
