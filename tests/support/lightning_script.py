"""A Lightning Trainer, which starts as many ranks as its first argument says."""

import sys

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return self.layer(batch[0]).sum()

    def validation_step(self, batch):
        self.layer(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def loader(size, shuffle):
    return DataLoader(TensorDataset(torch.arange(float(size))[:, None]), 8, shuffle=shuffle)


if __name__ == "__main__":
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=int(sys.argv[1]), max_epochs=2, **quiet)
    trainer.fit(Model(), loader(128, shuffle=True), loader(64, shuffle=False))
