"""Training on `open_loader`, with checkpoints that resume in mid-epoch.

python examples/train.py checkpoint.pt 20 data.path=/images [OVERRIDE ...]

Each run goes on from the checkpoint, until 20 steps have been taken in all. To try it with no
images, pass data.generated=true in place of data.path.
"""

import sys
from pathlib import Path

import torch

from harness import open_loader

SAVE_EVERY = 5


def train(checkpoint, last_step, overrides):
    torch.manual_seed(0)
    settings = "data=image_folder", "data.size=32", "batch_size=16"
    with open_loader(*settings, *overrides) as loader:
        model, step = torch.nn.Linear(32 * 32 * 3, 10), 0
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
        if checkpoint.exists():
            saved = torch.load(checkpoint, map_location="cpu")
            model.load_state_dict(saved["model"])
            loader.load_state_dict(saved["loader"])
            step = saved["step"]
        while step < last_step:
            for batch in loader:  # each pass is the next epoch
                images, labels = batch["image"].flatten(1) / 255, batch["label"]
                scores = model.to(images.device)(images)
                loss = torch.nn.functional.cross_entropy(scores, labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                step += 1
                print(f"step {step}: loss {loss.item():.4f}")
                if step % SAVE_EVERY == 0 or step == last_step:
                    state = {
                        "model": model.state_dict(),
                        "loader": loader.state_dict(),
                        "step": step,
                    }
                    torch.save(state, checkpoint.with_suffix(".part"))
                    checkpoint.with_suffix(".part").replace(checkpoint)
                if step == last_step:
                    break


if __name__ == "__main__":
    train(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
