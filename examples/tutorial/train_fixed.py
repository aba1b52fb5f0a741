"""The tutorial's training script, after its two repairs."""

import time

import numpy as np
import torch
from photos import CLASSES, photo_files
from PIL import Image
from torch.utils.data import DataLoader, Dataset


class Photos(Dataset):
    def __init__(self, files):
        self.files = files

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        path = self.files[index]
        image = Image.open(path)
        image.draft("RGB", (192, 192))
        image = image.convert("RGB").resize((96, 96))
        pixels = torch.from_numpy(np.array(image)) / 255
        return pixels, CLASSES.index(path.parent.name)


def main():
    files = photo_files()
    training, validation = Photos(files[:-32]), Photos(files[-32:])
    options = {"batch_size": 8, "num_workers": 2, "persistent_workers": True}
    training_loader = DataLoader(training, shuffle=True, **options)
    validation_loader = DataLoader(validation, **options)

    model = torch.nn.Linear(3, len(CLASSES))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for epoch in range(4):
        for pixels, labels in training_loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(pixels.mean((1, 2))), labels).backward()
            optimizer.step()
            time.sleep(0.03)  # stands in for a real model's step on a GPU
        with torch.no_grad():
            right = [model(x.mean((1, 2))).argmax(1) == y for x, y in validation_loader]
        print(f"epoch {epoch}: validation accuracy {torch.cat(right).float().mean():.0%}")


if __name__ == "__main__":
    main()
