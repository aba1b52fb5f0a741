"""A worker's buffer is used again only when nothing shows it any more."""

import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

from harness.loading.backends import torch_loader
from harness.loading.backends.torch_loader import Receiver, Sender
from tests.support.loading import small_loader


def test_a_buffer_is_reused_only_after_its_last_view_is_gone():
    receiver = Receiver()
    sender = Sender(receiver)

    def carry(value):
        (array := sender.lend(1000))[:] = value
        return pickle.loads(ForkingPickler.dumps(sender.send({"x": array}, 0)))["x"]

    view = carry(1)[10:20].numpy()
    assert [int(carry(value)[0]) for value in range(2, 9)] == list(range(2, 9))
    assert (view == 1).all() and len(receiver.buffers) == 2
    del view
    kept = carry(9), carry(10)
    assert [int(tensor[0]) for tensor in kept] == [9, 10] and len(receiver.buffers) == 2


@pytest.mark.parametrize("most_held", [0, 96])
@pytest.mark.parametrize("persistent", ["true", "false"])
def test_batches_are_right_after_an_abandoned_epoch(h264, monkeypatch, most_held, persistent):
    monkeypatch.setattr(torch_loader, "_MOST_HELD_BUFFERS", most_held)
    epochs = []
    for workers in (0, 2):
        options = "data.size=64", f"backend.workers={workers}", f"backend.persistent={persistent}"
        with small_loader(h264, *options) as loader:
            next(iter(loader))
            loader.set_epoch(1)
            epochs.append(np.concatenate([batch["video"] for batch in loader]))
    assert np.array_equal(*epochs)
