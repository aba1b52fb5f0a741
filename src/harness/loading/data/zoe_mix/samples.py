"""Generate a sample mix: chats of log-normal length, captions of 720p images, video and speech."""

import json
import wave
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from harness.loading.data.bdd_video.samples import scene, write_drive
from harness.loading.workload import IndexContext
from harness.storage.cache import cached_folder

_WORDS = ["the", "road", "bends", "past", "a", "field", "under", "clear", "sky", "前方", "路口"]
_MIX = """\
xlsx_sample_num: 5
dataset:
  chat: {data_paths: [chat.jsonl]}
  captions: {ratio: 0.5, data_paths: [captions.json]}
  video: {data_paths: [video.jsonl]}
  speech: {ratio: 2, num: 24, data_paths: [speech.jsonl]}
"""


def sample_mix(context: IndexContext) -> Path:
    """Return the generated mix file, writing it into the cache on first use."""
    folder = context.cache_dir / "zoe_mix" / "samples-v1"
    return cached_folder(folder, _write_files, context.progress) / "mix.yaml"


def _write_files(folder: Path) -> None:
    (folder / "mix.yaml").write_text(_MIX)
    random = np.random.default_rng(0)

    def row(media: str = "", path: str = "") -> dict[str, Any]:
        words = min(int(random.lognormal(np.log(100), 1)) + 1, 4000)
        question = f"<{media}>What is this?" if media else "Describe the way."
        turns = {"user": question, "assistant": " ".join(random.choice(_WORDS, words))}
        messages = [{"role": role, "content": text} for role, text in turns.items()]
        return {"messages": messages} | ({f"{media}s": [path]} if media else {})

    for number in range(16):
        _, jpeg = cv2.imencode(".jpg", scene(random)[..., ::-1])
        (folder / f"{number}.jpg").write_bytes(jpeg.tobytes())
        with wave.open(str(folder / f"{number}.wav"), "wb") as sound:
            sound.setparams((1, 2, 22_050, 0, "NONE", ""))
            tone = np.sin(np.arange(22_050 * (1 + number % 5)) * (0.05 + number / 100))
            sound.writeframes((8000 * tone).astype("<i2").tobytes())
    write_drive(folder / "drive.mov", seed=1, seconds=3)

    lines = {
        "chat": [row() for _ in range(260)],
        "video": [row("video", "drive.mov") for _ in range(4)],
        "speech": [row("audio", f"{number}.wav") for number in range(16)],
    }
    for name, rows in lines.items():
        text = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in rows)
        (folder / f"{name}.jsonl").write_text(text, "utf-8")
    captions = [row("image", f"{number % 16}.jpg") for number in range(192)]
    (folder / "captions.json").write_text(json.dumps(captions), "utf-8")
