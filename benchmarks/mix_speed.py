"""Time turning rows with a 720p JPEG each into seven normalised 448² tiles and ChatML tokens."""

import json
import time

import cv2
import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from benchmarks.rig import DATA, Claim, alternate, ratio
from harness import open_loader
from harness.loading.data.bdd_video.samples import scene
from harness.loading.data.zoe_mix.config import NORMALISATIONS
from harness.loading.data.zoe_mix.layout import ChatTokenizer, anyres
from harness.loading.workload import IndexContext
from harness.system.progress import Progress
from harness.system.resources import usable_cores
from tests.support.mixes import chat, write_lines

ROWS = 192
BATCH = 4
SIZE = 448  # a tile's side
TILE_TOKENS = 1024
LENGTH = 32768  # of a padded sequence


def captions():
    folder, random = DATA / "captions", np.random.default_rng(0)
    if not (folder / "rows.jsonl").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for number in range(32):
            cv2.imwrite(
                str(folder / f"{number}.jpg"), scene(random), [cv2.IMWRITE_JPEG_QUALITY, 90]
            )
        rows = [
            chat("<image>What?", "a road " * (n % 90), image=f"{n % 32}.jpg") for n in range(ROWS)
        ]
        write_lines(folder / "rows.jsonl", rows)
    return folder / "rows.jsonl"


class PerRow(Dataset):
    """The baseline dataset, in which Pillow makes each row's tiles, and NumPy normalises them."""

    def __init__(self, path):
        self.folder, self.rows = path.parent, [json.loads(line) for line in path.open()]
        self.tokenizer = ChatTokenizer(None, IndexContext(DATA, Progress(), False, seed=0))
        self.mean, self.std = np.array(NORMALISATIONS["imagenet"], np.float32)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row, tokenizer = self.rows[index], self.tokenizer
        image = Image.open(self.folder / row["image"]).convert("RGB")
        grid = anyres(image.height, image.width, SIZE, 1, 6)
        canvas = Image.new("RGB", (grid.columns * SIZE, grid.rows * SIZE))
        canvas.paste(
            image.resize((grid.width, grid.height), Image.BILINEAR), grid.corner(SIZE)[::-1]
        )
        corners = [(x * SIZE, y * SIZE) for y in range(grid.rows) for x in range(grid.columns)]
        views = [image.resize((SIZE, SIZE), Image.BILINEAR)]
        views += [canvas.crop((x, y, x + SIZE, y + SIZE)) for x, y in corners]
        tiles = [(np.asarray(view, np.float32) / 255 - self.mean) / self.std for view in views]
        images = np.stack([tile.transpose(2, 0, 1) for tile in tiles])

        question, answer = (turn["content"] for turn in row["messages"])
        prompt = [
            tokenizer.start,
            *tokenizer.encode("user\n"),
            *[tokenizer.image] * len(views) * TILE_TOKENS,
        ]
        prompt += [
            *tokenizer.encode(question.removeprefix("<image>")),
            tokenizer.end,
            *tokenizer.encode("\n"),
        ]
        prompt += [tokenizer.start, *tokenizer.encode("assistant\n")]
        reply = [*tokenizer.encode(answer), tokenizer.end]
        tokens = prompt + reply + tokenizer.encode("\n")
        ids, labels = np.zeros(LENGTH, np.int64), np.full(LENGTH, -100)
        ids[: len(tokens)], labels[len(prompt) : len(tokens) - 1] = tokens, reply
        return {"input_ids": ids, "labels": labels, "attention_mask": ids > 0, "images": images}


def collate(rows):
    images = torch.cat([torch.from_numpy(row.pop("images")) for row in rows])
    return torch.utils.data.default_collate(rows) | {"images": images}


def ordinary(path):
    options = {"num_workers": usable_cores(), "multiprocessing_context": "fork"}
    batches = iter(DataLoader(PerRow(path), BATCH, shuffle=True, collate_fn=collate, **options))
    began = time.perf_counter()
    return sum(len(batch["input_ids"]) for batch in batches) / (time.perf_counter() - began)


def built_in(path, backend):
    with open_loader(
        "data=zoe_mix",
        f"data.path={path}",
        "data.tokenizer=bytes",
        f"backend={backend}",
        "device=cpu",
    ) as loader:
        began = time.perf_counter()
        return sum(len(batch["input_ids"]) for batch in loader) / (time.perf_counter() - began)


def levels_apart(path):
    """Check that both loaders give the same tokens, and return their mean pixel difference."""
    with open_loader(
        "data=zoe_mix",
        f"data.path={path}",
        "data.tokenizer=bytes",
        "backend.workers=0",
        "device=cpu",
    ) as loader:
        actual = next(iter(loader))
        rows = PerRow(path)
        expected = collate([rows[loader.describe(id_)["row"]] for id_ in actual["sample_id"]])
    assert all(torch.equal(actual[key], expected[key]) for key in expected if key != "images")
    return float((actual["images"] - expected["images"]).abs().mean()) * 255 * 0.226


def claims():
    path = captions()
    contenders = {backend: (built_in, path, backend) for backend in ("torch_loader", "dali_cpu")}
    rates = alternate({"Pillow and NumPy": (ordinary, path)} | contenders, "rows/s")
    yield Claim(
        "torch_loader / Pillow and NumPy", ratio(rates, "torch_loader", "Pillow and NumPy"), 3
    )
    yield Claim("levels of 255 between their pixels, on average", levels_apart(path), at_most=1)
