"""Generated stand-ins for dashcam footage: 720p H.264 at 3.6 Mbit/s, some stored sideways."""

from multiprocessing.pool import ThreadPool
from pathlib import Path

import av
import cv2
import numpy as np
from numpy.typing import NDArray

from harness.loading.media.view import write_display_matrix
from harness.loading.workload import IndexContext
from harness.storage.atomic import creating
from harness.storage.cache import load_or_build
from harness.system.resources import usable_cores

_FILES = 16
_SECONDS = 4
_FPS = 30
_WIDTH, _HEIGHT = 1280, 720
_ROTATIONS = (0, 90, 0, 270)


def sample_videos(context: IndexContext) -> Path:
    """Return the folder of sample videos, after generating any that it lacks."""
    folder = context.cache_dir / "bdd_video" / "samples-v1"
    paths = [folder / f"drive-{number:02}.mov" for number in range(_FILES)]

    def load() -> Path | None:
        return folder if all(path.exists() for path in paths) else None

    def build() -> Path:
        folder.mkdir(exist_ok=True)
        missing = [(path, seed, _SECONDS) for seed, path in enumerate(paths) if not path.exists()]
        with ThreadPool(min(_FILES, usable_cores())) as pool:
            for done, _ in enumerate(pool.imap(lambda job: write_drive(*job), missing), 1):
                context.progress.update("Generating sample videos", done, len(missing))
        return folder

    return load_or_build(folder, load, build, context.progress)


def write_drive(path: Path, seed: int, seconds: int) -> None:
    """Write a generated video, unless the file exists. The seed picks its scene and rotation."""
    rotation = _ROTATIONS[seed % len(_ROTATIONS)]
    with creating(path) as draft:
        _encode(draft, scene(np.random.default_rng(seed)), rotation, seconds)
        write_display_matrix(draft, rotation)


def _encode(path: Path, view: NDArray[np.uint8], rotation: int, seconds: int) -> None:
    """Encode one second as one GOP, and store it again and again.

    That costs as much to decode as footage that goes on, and far less to make.
    """
    # Over a single GOP, x264 gives a tenth less than the bit rate that it is asked for.
    options = {
        "preset": "superfast",
        "x264-params": f"keyint={_FPS}:scenecut=0:threads=1:bitrate=4000",
    }
    with av.open(str(path), "w", format="mov") as container:
        stream = container.add_stream("libx264", _FPS, options=options)
        assert isinstance(stream, av.VideoStream)
        stream.codec_context.width, stream.codec_context.height = (
            (_HEIGHT, _WIDTH) if rotation % 180 else (_WIDTH, _HEIGHT)
        )
        packets = []
        for number in range(_FPS):
            packets += stream.encode(_frame(view, number, rotation))
        packets += stream.encode()
        for second in range(seconds):
            for packet in packets:
                assert packet.pts is not None and packet.dts is not None
                copy = av.Packet(bytes(packet))
                copy.stream, copy.time_base = stream, packet.time_base
                copy.pts, copy.dts = packet.pts + second * _FPS, packet.dts + second * _FPS
                copy.duration, copy.is_keyframe = 1, packet.is_keyframe
                container.mux(copy)


def scene(random: np.random.Generator) -> NDArray[np.uint8]:
    """Draw sky, verge and road, with texture at several scales for the encoder to spend bits on."""
    pixels = np.empty((_HEIGHT, _WIDTH, 3), np.float32)
    horizon = _HEIGHT * 2 // 5
    pixels[:horizon], pixels[horizon:] = (120, 165, 220), (75, 115, 60)
    road = [(_WIDTH // 2, horizon), (_WIDTH, _HEIGHT), (0, _HEIGHT)]
    cv2.fillPoly(pixels, [np.array(road, np.int32)], (90, 90, 95))
    for grain in (80, 16, 4):
        noise = random.normal(0, 12, (_HEIGHT // grain, _WIDTH // grain, 3)).astype(np.float32)
        pixels += cv2.resize(noise, (_WIDTH, _HEIGHT))
    return pixels.clip(0, 255).astype(np.uint8)


def _frame(pixels: NDArray[np.uint8], number: int, rotation: int) -> av.VideoFrame:
    """Return the scene zoomed in by frame number, stored so that `rotation` stands it upright."""
    view = pixels[2 * number : _HEIGHT - 3 * number, 4 * number : _WIDTH - 4 * number]
    image = cv2.resize(view, (_WIDTH, _HEIGHT))
    if rotation:
        turn = cv2.ROTATE_90_CLOCKWISE if rotation == 90 else cv2.ROTATE_90_COUNTERCLOCKWISE
        image = cv2.rotate(image, turn)
    planes = np.asarray(cv2.cvtColor(image, cv2.COLOR_RGB2YUV_I420), np.uint8)
    return av.VideoFrame.from_ndarray(planes, "yuv420p")
