"""Under the default padding, an ordinary loop sees only real samples, on any number of ranks."""

import multiprocessing
import random

import pytest
import torch
import torch.distributed as dist

from harness import open_loader
from tests.support.images import encoded, picture, write_files
from tests.support.workloads import WORKLOADS, text


def rows_of(loader):
    """Return each batch as the ids of its real rows, and a hash of each row by its first id."""
    steps, contents = [], []
    for batch in loader:
        ids = batch["sample_id"].reshape(len(batch["sample_id"]), -1)  # a pack has several
        assert len(ids) and ids[:, 0].min() >= 0
        field = next(
            batch[name] for name in ("video", "image", "motion", "input_ids") if name in batch
        )
        assert len(field) == len(ids) and all(row.any() for row in field)
        if "attention_mask" in batch:
            assert batch["attention_mask"].any(1).all()
        steps.append(loader.sample_id[loader.sample_id >= 0].tolist())
        contents += ids[ids >= 0].tolist()
    return steps, contents


def run_rank(overrides, rank, world_size, store):
    """Read an epoch. The ranks of a stream need a process group, which may start late."""
    with open_loader(*overrides, rank=rank, world_size=world_size) as loader:
        if store:
            dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=world_size)
        return rows_of(loader)


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.__name__)
def test_every_rank_takes_every_step_with_real_samples(tmp_path, workload):
    name, *overrides = workload(tmp_path / "data")
    overrides += [f"data.path={tmp_path / 'data' / name}", "backend.workers=0", "device=cpu"]
    draw, everything = random.Random(workload.__name__), None
    for world_size in (1, 2, 3, 4):
        size = draw.randint(100, 400) if workload is text else draw.choice([1, 1, 2, 5])
        store = tmp_path / f"store{world_size}" if workload is text else None
        calls = [
            ([*overrides, f"batch_size={size}"], rank, world_size, store)
            for rank in range(world_size)
        ]
        if store:
            with multiprocessing.get_context("fork").Pool(world_size) as pool:
                ranks = pool.starmap_async(run_rank, calls, 1).get(120)
        else:
            ranks = [run_rank(*call) for call in calls]
        assert len({len(steps) for steps, _ in ranks}) == 1
        counted = sorted(id_ for steps, _ in ranks for step in steps for id_ in step)
        everything = everything or counted
        assert counted == everything == sorted({id_ for _, ids in ranks for id_ in ids})


def test_workers_can_be_forked_after_a_filler_was_decoded(h264):
    options = f"data.path={h264}", "data.size=16", "batch_size=5", "sampler=distributed"
    workers = "backend.workers=1", "backend.persistent=false"
    with open_loader(*options, *workers, rank=3, world_size=4) as loader:
        assert [rows_of(loader)[0][-1] for _ in range(2)] == [[], []]


@pytest.mark.parametrize("sampler", ["sequential", "distributed"])
def test_a_skipped_sample_is_left_out_and_an_empty_step_repeats_a_real_one(tmp_path, sampler):
    good = encoded(picture(1))
    files = {f"a/{n}.jpg": good if n in (0, 5) else good[: len(good) // 2] for n in range(6)}
    options = f"data.path={write_files(tmp_path, files)}", "data=image_folder", "data.size=8"
    reading = "data.on_error=skip", "batch_size=2", f"sampler={sampler}", "backend.workers=0"
    with open_loader(*options, *reading) as loader:
        steps, ids = rows_of(loader)
    assert [] in steps and len(ids) == len(steps) + sum(len(step) == 2 for step in steps)
    assert sorted(id_ for step in steps for id_ in step) == sorted(set(ids)) == [0, 5]


def test_a_filler_has_the_shape_of_its_bucket(h264):
    buckets = "sampler=flop_balance", "sampler.buckets=[[16,16,1],[32,48,1]]"
    options = f"data.path={h264}", "data.sequence_length=9", "batch_size=1", "backend.workers=0"
    shapes, fillers = [], 0
    for rank in range(4):
        with open_loader(*options, *buckets, rank=rank, world_size=4) as loader:
            shapes.append([])
            for batch in loader:
                assert batch["video"].any()
                shapes[-1].append(batch["video"].shape)
                fillers += torch.equal(loader.sample_id, torch.tensor([-1]))
    assert fillers and all(each == shapes[0] for each in shapes)
