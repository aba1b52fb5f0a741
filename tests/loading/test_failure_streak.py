"""`data.on_error=skip` skips a stretch of bad data, and never a fault of the machine."""

import shutil

import pytest

from harness import HarnessError, open_loader
from harness.loading.backends.torch_loader import TorchLoader
from harness.loading.batchers.failure_streak import LONG_STREAK
from harness.loading.workload import Block
from tests.support.images import encoded, picture, write_files
from tests.support.loading import real_ids

COUNT = 4 * LONG_STREAK


@pytest.fixture
def loader(tmp_path):
    image = encoded(picture(1))
    write_files(tmp_path / "data", {f"a/{number:03}.jpg": image for number in range(COUNT)})
    settings = "data=image_folder", "data.size=8", "batch_size=4", "sampler=sequential"
    options = "backend.workers=0", "data.on_error=skip", "padding=mask"
    with open_loader(f"data.path={tmp_path / 'data'}", *settings, *options) as loader:
        yield loader


@pytest.mark.parametrize("first", [0, 8])
def test_a_long_stretch_of_bad_files_is_skipped(tmp_path, loader, first):
    for path in sorted(tmp_path.glob("data/a/*"))[first:][: 3 * LONG_STREAK]:
        path.write_text("damaged")
    assert (len(real_ids(loader)), len(loader.skipped)) == (LONG_STREAK, 3 * LONG_STREAK)


def test_a_decoder_that_fails_on_good_files_stops_the_run(loader, monkeypatch):
    def blocks(self, chunks):
        return (Block.failed(chunk.ids, "an unknown text") for chunk in chunks)

    monkeypatch.setattr(TorchLoader, "blocks", blocks)
    with pytest.raises(HarnessError, match=r"in a row.*machine is at fault.*an unknown text"):
        list(loader)


def test_data_that_goes_away_stops_the_run(tmp_path, loader):
    batches = iter(loader)
    next(batches)
    shutil.rmtree(tmp_path / "data")
    with pytest.raises(HarnessError, match="still in place and mounted"):
        list(batches)


def test_a_gpus_fault_in_a_users_dataset_is_not_skipped():
    class Dataset:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            if index == 2:
                raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
            return index

    with (
        open_loader("data.on_error=skip", "backend.workers=0", dataset=Dataset()) as loader,
        pytest.raises(HarnessError, match="GPU ran out of memory"),
    ):
        list(loader)
