"""A little data for each workload.

Each function writes a folder, and returns the name in it for `data.path`, then more overrides.
"""

import json

import datasets
import numpy as np
import torch

from tests.support.corpora import documents, write_corpus
from tests.support.images import encoded, photos, picture, write_files
from tests.support.mixes import chat, write_lines
from tests.support.videos import write_video


def videos(folder):
    write_video(folder / "a 街.mov", 50, tag=1, rotation=90)
    write_video(folder / "deep/b.mkv", 40, tag=2, codec="libvpx-vp9")
    return "", "data=bdd_video", "data.size=32"


def mix(folder):
    write_files(folder, {"media/a #1.jpg": encoded(picture(9))})
    write_video(folder / "media/b.mp4", 30, tag=1)
    rows = [
        chat("<image>?", "a", image="../media/a #1.jpg"),
        chat("<video>?", "b", video="../media/b.mp4"),
    ]
    (folder / "rows").mkdir()
    write_lines(folder / "rows/a.jsonl", rows * 3 + [chat("c", "d")])
    (folder / "mix.yaml").write_text("dataset: {a: {ratio: 2, data_paths: [rows/a.jsonl]}}")
    return (
        "mix.yaml",
        "data=zoe_mix",
        "data.tokenizer=bytes",
        "data.image_size=28",
        "data.image_token_length=4",
        "data.max_length=200",
        "data.pack=across",
    )


def motions(folder):
    folder.mkdir()
    torch.save(torch.rand(5, 4096), folder / "e.pt")
    for number in range(9):
        np.save(folder / f"{number}.npy", np.random.default_rng(number).random((40 + number, 276)))
    records = [{"motion_path": f"{number}.npy", "prompt_emb_path": "e.pt"} for number in range(9)]
    (folder / "train.json").write_text(json.dumps(records))
    return "train.json", "data=motion"


def text(folder):
    for name in ("a.jsonl", "b.txt.gz", "c.parquet"):
        write_corpus(folder / name, documents(80))
    return "", "data=pinyin_stream", "batch_size=512"


def saved_text(folder):
    datasets.Dataset.from_dict({"text": documents(80)}).save_to_disk(folder)
    return "", "data=pinyin_stream", "batch_size=512"


def pictures(folder):
    write_files(folder, photos())
    return "", "data=image_folder", "data.size=16"


WORKLOADS = [videos, mix, motions, text, pictures]
