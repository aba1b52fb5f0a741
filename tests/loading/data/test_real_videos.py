"""Files that other people made, from the folder in HARNESS_SAMPLES."""

import cv2
import numpy as np
import pytest
import torch

from tests.support.loading import CPU_BACKENDS, ids_of, small_loader

pytestmark = pytest.mark.dali


def test_both_cpu_backends_deliver_the_same(real_samples):
    epochs = []
    for backend in ("torch_loader", "dali_cpu"):
        overrides = f"backend={backend}", "data.sequence_length=3"
        with small_loader(real_samples / "video", *overrides) as loader:
            epochs.append(list(loader))
            assert loader.workload.notes.details["files"] == 12
    assert ids_of(epochs[0]) == ids_of(epochs[1])
    assert all(torch.equal(a["video"], b["video"]) for a, b in zip(*epochs, strict=True))


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_frames_match_the_reference_frames(real_samples, backend):
    overrides = (
        f"backend={backend}",
        "data.sequence_length=1",
        "data.size=224",
        "sampler=sequential",
    )
    with small_loader(real_samples / "video/nasa_13013.mp4", *overrides) as loader:
        frames = torch.cat([batch["video"][batch["sample_id"] >= 0, 0] for batch in loader])
    assert len(frames) == 390
    references = sorted((real_samples / "video/ref").glob("*.png"))
    assert references
    for path in references:
        image = torch.from_numpy(cv2.imread(str(path))[..., ::-1].copy()).permute(2, 0, 1)[None]
        scaled = torch.nn.functional.interpolate(
            image.float(), 224, mode="bilinear", antialias=True
        )
        difference = frames[int(path.stem[-6:])] - scaled[0].permute(1, 2, 0)
        assert np.abs(difference.numpy()).mean() < 2
