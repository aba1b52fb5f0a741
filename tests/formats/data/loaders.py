"""A user's datasets and loaders, as `data.target` names them."""

from torch.utils.data import DataLoader, Dataset


class Numbers(Dataset):
    def __len__(self):
        return 45

    def __getitem__(self, index):
        return {"id": index, "square": index * index}


def dataset():
    return Numbers()


def loader():
    return DataLoader(Numbers(), batch_size=4, shuffle=True)


def repeating_loader():
    """Deliver sample 0 twice, and never sample 44."""
    return DataLoader(Numbers(), batch_size=4, sampler=[0, *range(44)])


def broken_loader():
    raise RuntimeError("The disk is gone.")
