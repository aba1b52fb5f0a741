"""`data.rebuild` changes only the keys that were given, and says what that may do to a stream."""

import cv2
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from harness import open_loader
from harness.adapters.loader_settings import apply_settings, settings_of, worker_settings
from harness.config.compose import compose
from harness.system.errors import UnsupportedError
from harness.system.resources import thread_limit_code


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(8))


def rebuild(loader, *overrides):
    config = compose(["data=custom", "data.target=a:b", "data.rebuild=true", *overrides])
    return apply_settings(loader, worker_settings(config), has_gpu=True)


@pytest.mark.parametrize(
    ("key", "value"), [("workers", 2), ("prefetch", 7), ("persistent", True), ("pin_memory", True)]
)
def test_only_the_given_key_changes(key, value):
    loader = DataLoader(range(8), num_workers=1, prefetch_factor=5)
    before = settings_of(loader)
    assert bool(rebuild(loader, f"backend.{key}={value}")) == (key == "persistent")
    assert settings_of(loader) == before | {key: value}


@pytest.mark.parametrize(("had", "gets", "warns"), [(2, 4, 1), (2, 1, 1), (0, 1, 0), (2, 2, 0)])
def test_a_change_to_a_streams_workers_is_announced(had, gets, warns):
    loader = DataLoader(Stream(), num_workers=had)
    assert len(rebuild(loader, f"backend.workers={gets}")) == warns


def raise_threads(worker):
    torch.set_num_threads(4)
    cv2.setNumThreads(4)
    threadpool_limits(4)


def raise_threads_and_paste(worker):
    raise_threads(worker)
    exec("\n".join(thread_limit_code(1)))


def pool_sizes(batch):
    pools = {pool["user_api"]: pool["num_threads"] for pool in threadpool_info()}
    return {torch.get_num_threads(), cv2.getNumThreads(), pools["blas"]}


@pytest.mark.skipif(not threadpool_info(), reason="Apple's BLAS has no pool to limit")
@pytest.mark.parametrize(
    ("init", "overrides", "threads"),
    [
        (raise_threads, [], 4),
        (raise_threads, ["backend.threads=1"], 1),
        (raise_threads, ["backend.threads=2"], 2),
        (raise_threads_and_paste, [], 1),
    ],
)
def test_the_key_and_the_code_to_paste_limit_every_pool(init, overrides, threads):
    loader = DataLoader([0], num_workers=1, worker_init_fn=init, collate_fn=pool_sizes, timeout=60)
    rebuild(loader, *overrides)
    assert list(loader) == [{threads}]


@pytest.mark.parametrize("is_old_torch", [False, True])
def test_giving_up_the_order_is_announced_and_so_is_a_torch_that_cannot(is_old_torch):
    loader = DataLoader(range(8), num_workers=2)
    if is_old_torch:
        vars(loader).pop("in_order", None)
    has_argument = hasattr(loader, "in_order")
    (warning,) = rebuild(loader, "backend.in_order=false")
    assert ("not repeatable" if has_argument else "needs torch 2.6") in warning
    assert settings_of(loader)["in_order"] is (False if has_argument else None)


def test_the_built_in_loader_keeps_its_order():
    with pytest.raises(UnsupportedError, match="always keeps its order"):
        open_loader("backend.in_order=false", dataset=TensorDataset(torch.arange(8)))
