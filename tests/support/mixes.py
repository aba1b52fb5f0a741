"""Conversations and their media, small enough to load in milliseconds."""

import json

import av
import numpy as np
import torch
from PIL import Image

from harness import open_loader
from tests.support.videos import write_video

START, END, IMAGE, AUDIO = 257, 258, 259, 260
SMALL = ("data.image_size=16", "data.image_token_length=4", "data.max_length=256")
MIX = """\
xlsx_sample_num: 3
do_dataset_cast: true
dataset:
  chat: {ratio: 0.5, data_paths: [chat.jsonl]}
  media: {ratio: 2.5, num: 22, data_paths: [media.json], do_dataset_format: false}
  off: {ratio: 0, data_paths: [absent.json]}
"""


def mix_loader(path, *overrides, **ranks):
    device = [] if "backend=dali_gpu" in overrides else ["device=cpu"]
    basics = "data=zoe_mix", f"data.path={path}", "backend.workers=0", *SMALL, *device
    return open_loader(*basics, "data.tokenizer=bytes", *overrides, **ranks)


def chat(question, answer="ok", **columns):
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": turns} | columns


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return path


def write_image(path, width=64, height=36, seed=0, mode="RGB", orientation=None):
    cells = np.random.default_rng(seed).integers(30, 226, (3, 4, 3), np.uint8)
    image = Image.fromarray(cells).resize((width, height), Image.BICUBIC).convert(mode)
    exif = Image.Exif()
    exif[0x0112] = orientation or 1
    image.save(path, quality=95, **({"exif": exif} if orientation else {}))
    return path


def write_tone(path, seconds=1.0, rate=44_100):
    """Write 440 Hz at half of full scale, in stereo."""
    codec = {".wav": "pcm_s16le", ".flac": "flac", ".mp3": "libmp3lame"}[path.suffix]
    tone = 16384 * np.sin(2 * np.pi * 440 * np.arange(int(seconds * rate)) / rate)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate)
        frame = av.AudioFrame.from_ndarray(tone.repeat(2)[None].astype(np.int16), "s16", "stereo")
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


def write_mix(folder):
    """Write a mix of 37 rows: 15 from a file of 30 chats, and 22 from one of 9 with media."""
    write_lines(
        folder / "chat.jsonl", [chat(f"q{n}", "答" * (n % 7) + "a", id=n) for n in range(30)]
    )
    images = [
        write_image(folder / "a.jpg"),
        write_image(folder / "b 图.JPG", 30, 50, 1, orientation=6),
        write_image(folder / "c.png", 12, 12, 2),
        write_image(folder / "d.png", 40, 20, 3, "RGBA"),
        write_image(folder / "e.jpg", 40, 40, 4, "CMYK"),
        write_image(folder / "f.gif", 20, 40, 5),
    ]
    write_video(folder / "v.mp4", 70, rotation=90)
    write_tone(folder / "s.flac")
    rows = [chat("<image>?", id=path.name, image=path.name) for path in images]
    rows += [
        chat("<|image|><video>x<image>", images=["a.jpg", "d.png"], videos=["v.mp4"], audios=None),
        chat("<audio>", "<audio>hello", audios=["s.flac"] * 2, images=[]),
        {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]},
    ]
    (folder / "media.json").write_text(json.dumps(rows))
    (folder / "mix.yaml").write_text(MIX)
    return folder / "mix.yaml"


def text_of(ids):
    """Decode the byte tokenizer's ids, with one character for each special token."""
    names = {START: b"<", END: b">", IMAGE: b"I", AUDIO: b"A", -100: b"_", 0: b""}
    return b"".join(names.get(i) if i in names else bytes([i - 1]) for i in ids.tolist()).decode()


def assert_same_batches(actual, expected, pixel_levels=0):
    """Assert equality, but let each tile differ by `pixel_levels` of 255 on average."""
    assert len(actual) == len(expected)
    for one, other in zip(actual, expected, strict=True):
        assert one.keys() == other.keys()
        for key in one:
            assert (one[key].shape, one[key].dtype) == (other[key].shape, other[key].dtype), key
            if key == "images" and pixel_levels and len(one[key]):
                levels = (one[key].cpu() - other[key]).abs().mean(dim=(1, 2, 3)) * 255 * 0.226
                assert levels.max() < pixel_levels
            else:
                assert torch.equal(one[key].cpu(), other[key]), key


def text_and_labels(folder, row, *overrides):
    """Load one row, and return its text, its labelled text and the loader's warnings."""
    names = {START: b"<|im_start|>", END: b"<|im_end|>", IMAGE: b"I", AUDIO: b"A", -100: b""}
    options = "batch_size=1", "data.variable_length=true", "data.max_length=4096"
    options += "data.max_patch_grid=1", *overrides
    with mix_loader(write_lines(folder / "row.jsonl", [row]), *options) as loader:
        (batch,) = loader
    text, labels = (
        b"".join(names[i] if i in names else bytes([i - 1]) for i in batch[key][0].tolist())
        for key in ("input_ids", "labels")
    )
    return text.decode(), labels.decode(), loader.warnings


_TIDE = {"name": "tide", "description": "潮", "parameters": {"port": {"type": "string"}}}
_CALLS = [{"name": "tide", "arguments": {"port": port}} for port in ("Brest", "青岛")]
TOOLS = [{"type": "function", "function": _TIDE}]
WITH_TOOLS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Tides?"},
    {"role": "assistant", "content": "", "tool_calls": [{"function": c} for c in _CALLS]},
    {"role": "tool", "content": "3 m"},
    {"role": "tool", "content": "1 m"},
    {"role": "assistant", "content": "Again.", "tool_calls": [{"function": _CALLS[0]}]},
    {"role": "tool", "content": "4 m"},
    {"role": "assistant", "content": "Rising."},
]
SHAREGPT_WITH_TOOLS = {
    "system": "Be brief.",
    "tools": json.dumps([_TIDE]),
    "conversations": [
        {"from": role, "value": value}
        for role, value in [
            ("human", "Tides?"),
            ("function_call", json.dumps(_CALLS)),
            ("observation", "3 m"),
            ("observation", "1 m"),
            ("gpt", "Again."),
            ("function_call", json.dumps(_CALLS[0])),
            ("observation", "4 m"),
            ("gpt", "Rising."),
        ]
    ],
}
