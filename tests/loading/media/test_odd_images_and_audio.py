"""Odd metadata never costs a picture or a sound, and no pixel is lost in silence."""

import io
import struct
import subprocess
import sys
import zlib

import av
import numpy as np
import pytest
from PIL import Image

from harness.loading.media.audio import RATE, audio_seconds, decode_audio
from harness.loading.media.image import decode_image, probe_image
from harness.loading.media.source import MediaError
from tests.support.command import ONE_EPOCH, run
from tests.support.images import by_path, encoded, images, picture, write_files
from tests.support.loading import CPU_BACKENDS
from tests.support.mixes import write_tone
from tests.support.videos import write_video

UPRIGHT = np.asarray(picture(50)).astype(int)
T = Image.Transpose
STORED = {2: T.FLIP_LEFT_RIGHT, 3: T.ROTATE_180, 5: T.TRANSPOSE, 6: T.ROTATE_90, 8: T.ROTATE_270}


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def decoded(data):
    info = probe_image(data)
    pixels = decode_image(data, info)
    assert pixels.shape[:2] == (info.height, info.width)
    return pixels.astype(int)


def chunk(kind, data, checksum=None):
    checksum = zlib.crc32(kind + data) if checksum is None else checksum
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", checksum)


def exif(orientation):
    (tags := Image.Exif())[0x0112] = orientation
    return tags


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("kind", ["TIFF", "PNG", "WEBP", "JPEG", "late PNG"])
def test_an_image_is_turned_once(kind, orientation):
    image, tags = picture(50).transpose(STORED[orientation]), exif(orientation)
    if kind == "late PNG":
        data = saved(image, "PNG")
        data = data[:-12] + chunk(b"eXIf", tags.tobytes()[6:]) + data[-12:]
    else:
        data = saved(image, kind, exif=tags)
    assert np.abs(decoded(data) - UPRIGHT).mean() < 3


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_malformed_metadata_costs_no_picture(tmp_path, backend):
    jpeg, png = saved(picture(50), "JPEG", dpi=(72, 72)), saved(picture(50), "PNG")
    files = {"sound.jpg": jpeg}
    for number, block in enumerate([b"II*\0\x08\0", b"nonsense", b"MM\0*\xff\xff\xff\xff"]):
        segment = b"\xff\xe1" + struct.pack(">H", len(block) + 8) + b"Exif\0\0" + block
        files[f"{number}.jpg"] = jpeg[:20] + segment + jpeg[20:]
        files[f"{number}.png"] = png[:33] + chunk(b"eXIf", block) + png[33:]
    huge = chunk(b"zTXt", b"k\0\0" + zlib.compress(bytes(5 * 10**6)))
    files["checksum.png"] = png[:33] + chunk(b"tEXt", b"k\0v", checksum=0) + png[33:]
    files["huge text.png"] = png[:33] + huge + png[33:]
    files["huge text at the end.png"] = png[:-12] + huge + png[-12:]
    with images(write_files(tmp_path, files), f"backend={backend}") as loader:
        found = by_path(loader)
    expected = np.asarray(picture(50).resize((16, 16), Image.BILINEAR)).astype(int)
    assert len(found) == len(files)
    assert all(np.abs(pixels - expected).mean() < 3 for pixels in found.values())


def test_deep_images_are_scaled_or_refused():
    grey = UPRIGHT[..., 0]
    for values in ((grey / 255).astype("f4"), grey.astype("i4"), (grey * 257).astype("u2")):
        assert np.array_equal(decoded(saved(Image.fromarray(values), "TIFF"))[..., 1], grey)
    for values in ((grey * 257).astype("i4"), (grey - 9.0).astype("f4"), grey * np.float32("nan")):
        with pytest.raises(MediaError, match="does not say which is white"):
            decoded(saved(Image.fromarray(values.astype(values.dtype.kind + "4")), "TIFF"))


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("layout", ["source", "raw"])
def test_lost_transparency_is_warned_of(tmp_path, backend, layout):
    files = {"a.jpg": encoded(picture(0)), "opaque.png": saved(picture(0).convert("RGBA"), "PNG")}
    files["clear.png"] = saved(Image.new("RGBA", (9, 9)), "PNG")
    with images(
        write_files(tmp_path, files), f"backend={backend}", f"data.layout={layout}"
    ) as loader:
        list(loader)
    (warning,) = (warning for warning in loader.warnings if "Transparency is dropped" in warning)
    assert warning.startswith(f"{tmp_path}/clear.png")


@pytest.mark.slow
def test_a_benchmark_warns_of_what_any_rank_read(tmp_path):
    files = {"a.jpg": encoded(picture(0)), "b.png": saved(Image.new("RGBA", (9, 9)), "PNG")}
    data = "data=image_folder", f"data.path={write_files(tmp_path / 'images', files)}"
    one_each = "ranks=2", "sampler=sequential", "device=cpu", "batch_size=1"
    warnings = run(tmp_path, *data, *ONE_EPOCH, *one_each).result["warnings"]
    (warning,) = (warning for warning in warnings if "Transparency is dropped" in warning)
    assert "b.png" in warning


@pytest.mark.parametrize(
    ("name", "codec", "muxer"), [("a.aac", "aac", {}), ("a.mp3", "libmp3lame", {"write_xing": "0"})]
)
def test_a_sound_is_as_long_as_it_plays(tmp_path, name, codec, muxer):
    """Silence takes few bytes, so a length that is estimated from the first is too long."""
    sound = np.random.default_rng(0).uniform(-0.5, 0.5, (1, 6 * 44100)).astype("f4")
    sound[:, : 3 * 44100] = 0
    with av.open(str(tmp_path / name), "w", container_options=muxer) as container:
        stream = container.add_stream(codec, 44100, layout="mono")
        stream.codec_context.options = {"flags": "+qscale", "global_quality": "236"}
        frame = av.AudioFrame.from_ndarray(sound, "fltp", "mono")
        frame.sample_rate = 44100
        container.mux([*stream.encode(frame), *stream.encode()])
    with av.open(str(tmp_path / name)) as container:
        assert container.duration > 7e6
    assert audio_seconds(tmp_path / name) == pytest.approx(6, abs=0.1)


def test_a_damaged_moment_of_sound_is_warned_of(tmp_path):
    data = bytearray(write_tone(tmp_path / "a.mp3", 2).read_bytes())
    with av.open(str(tmp_path / "a.mp3")) as container:
        start = list(container.demux())[30].pos
    data[start + 4 : start + 36] = b"\xff" * 32
    warnings = []
    assert 1.9 < len(decode_audio(bytes(data), warnings.append)) / RATE < 2
    assert warnings == ["A moment of the sound is damaged, and is left out."]


def test_joined_sounds_of_two_rates(tmp_path):
    parts = [write_tone(tmp_path / "a.mp3", 1, rate).read_bytes() for rate in (44100, 22050)]
    assert len(decode_audio(b"".join(parts), pytest.fail)) / RATE == pytest.approx(2, abs=0.2)
    assert audio_seconds(b"".join(parts)) == pytest.approx(2, abs=0.2)


@pytest.mark.dali
@pytest.mark.slow
def test_dali_prints_nothing_about_sound_videos(tmp_path):
    data = write_video(tmp_path / "0.webm", 4, codec="libvpx-vp9").read_bytes()
    write_files(tmp_path, {f"{number}.webm": data for number in range(60)})
    program = f"""
from harness import open_loader
options = "data.size=32", "backend=dali_cpu", "backend.workers=1"
with open_loader("data.path={tmp_path}", *options) as loader:
    print(sum(len(batch["video"]) for _ in range(2) for batch in loader))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("120\n", "")
