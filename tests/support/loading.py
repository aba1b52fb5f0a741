"""Opening small built-in loaders, and reading the ids of their batches."""

import pytest

from harness import open_loader

CPU_BACKENDS = [
    "torch_loader",
    pytest.param("dali_cpu", marks=[pytest.mark.dali, pytest.mark.slow]),
]


def small_loader(path, *overrides, **ranks):
    """Open a loader of small batches, on the CPU unless the backend needs a GPU."""
    defaults = ["data.size=32", "batch_size=8", "backend.workers=2"]
    device = [] if "backend=dali_gpu" in overrides else ["device=cpu"]
    return open_loader(f"data.path={path}", *defaults, *device, *overrides, **ranks)


def ids_of(batches):
    """Return a list of ids for each batch, padding included."""
    return [batch["sample_id"].tolist() for batch in batches]


def real_ids(batches):
    """Return the ids of all batches in one list, without the padding."""
    return [id_ for ids in ids_of(batches) for id_ in ids if id_ >= 0]
