"""Training a small video classifier, with checkpoints that resume on any number of ranks.

torchrun --standalone --nproc-per-node 2 examples/train_video.py motion
python examples/train_video.py motion

Stop the first at any time: the second goes on with the clips that its epoch still owed. The
videos are written to the folder if it has none. In each, a random texture scrolls in one of four
directions, so no single frame tells its class.
"""

import argparse
import os
from pathlib import Path

import av
import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from harness import open_loader

DIRECTIONS = {"down": (1, 0), "left": (0, -1), "right": (0, 1), "up": (-1, 0)}
SAVE_EVERY = 5


def write_video(path, direction, seed):
    noise = torch.rand(1, 1, 12, 16, generator=torch.Generator().manual_seed(seed))
    texture = (255 * nn.functional.interpolate(noise, scale_factor=4, mode="bilinear"))[0, 0]
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, options={"g": "8"})
        stream.height, stream.width = texture.shape
        for number in range(24):
            shift = [2 * number * along for along in DIRECTIONS[direction]]
            pixels = np.dstack([texture.roll(shift, (0, 1)).byte().numpy()] * 3)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


def write_data(folder):
    (folder / "videos").mkdir(parents=True, exist_ok=True)
    for split, seeds in (("train", range(48)), ("val", range(48, 80))):
        rows = ["path,label"]
        for seed in seeds:
            direction = list(DIRECTIONS)[seed % len(DIRECTIONS)]
            write_video(folder / f"videos/{seed}.mp4", direction, seed)
            rows.append(f"{seed}.mp4,{direction}")
        (folder / f"{split}.csv").write_text("\n".join(rows) + "\n")


def open_split(folder, split, *overrides, **ranks):
    return open_loader(
        f"data.path={folder / 'videos'}",
        f"data.labels={folder / split}.csv",
        f"data.classes=[{','.join(DIRECTIONS)}]",
        "data.size=32",
        "data.short_side=40",
        "batch_size=16",
        "backend.workers=1",
        "device=cpu",
        *overrides,
        **ranks,
    )


def scores_of(model, batch):
    return model(batch["video"].permute(0, 4, 1, 2, 3) / 64 - 2)  # from [B,T,H,W,3]


def train(folder, epochs):
    rank = dist.get_rank() if dist.is_initialized() else 0
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv3d(3, 16, (2, 5, 5), stride=(1, 2, 2)),
        nn.ReLU(),
        nn.AdaptiveAvgPool3d(1),
        nn.Flatten(),
        nn.LayerNorm(16),
        nn.Linear(16, len(DIRECTIONS)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    augmented = "data.clips_per_video=4", "data.fit=random_crop"
    with open_split(folder, "train", *augmented) as loader:
        checkpoint, step = folder / "checkpoint.pt", 0
        if checkpoint.exists():
            saved = torch.load(checkpoint)
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            loader.load_state_dict(saved["loader"], strict=False)
            step = saved["step"]
            print(f"resuming after step {step}")
        parallel = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model

        while loader.state_dict()["epoch"] < epochs:
            for batch in loader:
                loss = nn.functional.cross_entropy(scores_of(parallel, batch), batch["label"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                step += 1
                if rank == 0 and step % SAVE_EVERY == 0:
                    print(f"step {step}: loss {loss.item():.3f}", flush=True)
                    parts = {"model": model, "optimizer": optimizer, "loader": loader}
                    state = {name: part.state_dict() for name, part in parts.items()}
                    torch.save(state | {"step": step}, checkpoint.with_suffix(".part"))
                    checkpoint.with_suffix(".part").replace(checkpoint)
    return model


@torch.no_grad()
def accuracy(model, folder):
    right = total = 0
    with open_split(folder, "val", "data.fit=center_crop", rank=0, world_size=1) as loader:
        for batch in loader:
            right += (scores_of(model, batch).argmax(1) == batch["label"]).sum().item()
            total += len(batch["label"])
    return right / total


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    is_first = not dist.is_initialized() or dist.get_rank() == 0
    if is_first and not (args.folder / "val.csv").exists():
        write_data(args.folder)
    if dist.is_initialized():
        dist.barrier()
    model = train(args.folder, args.epochs)
    if is_first:
        print(f"validation accuracy: {accuracy(model, args.folder):.0%}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
