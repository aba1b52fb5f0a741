"""Plans for data with locality: each sample once, exact resuming, and well-mixed batches."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from harness.loading.plan import PADDING, Catalog, Locality, Sharding
from harness.loading.samplers.chunked import Chunked
from harness.loading.samplers.config import ChunkedConfig
from harness.loading.samplers.listed import Distributed, Sequential

SAMPLERS = [Chunked, Distributed, Sequential]
FILES = st.lists(st.lists(st.integers(1, 20), min_size=1, max_size=4), min_size=1, max_size=8)


def catalog_of(files):
    """Return a catalog of these files, each given as a list of its chunks' lengths."""
    lengths = [length for chunks in files for length in chunks]
    sources = [number for number, chunks in enumerate(files) for _ in chunks]
    return Catalog(sum(lengths), 1, "", Locality(np.cumsum([0, *lengths]), np.array(sources)))


def steps_of(sampler, catalog, sharding, epoch=0, start=0, interleave=24):
    plan = sampler(ChunkedConfig("", "", interleave), catalog, sharding).plan(epoch)
    return list(plan.walk(start))


def flat(steps):
    return [id_ for step in steps for id_ in step.ids.tolist()]


def assert_chunks_feed_the_steps(steps, catalog):
    """Assert that each sample is read once, before its step, and that nothing else is read."""
    held = set()
    for step in steps:
        for ids, *_ in step.chunks:
            if catalog.locality:
                assert len(set(np.searchsorted(catalog.locality.bounds, ids, side="right"))) == 1
            assert held.isdisjoint(ids.tolist())
            held.update(ids.tolist())
        for id_ in step.ids[step.ids != PADDING].tolist():
            held.remove(id_)
    assert not held


@pytest.mark.parametrize("sampler", SAMPLERS)
@settings(derandomize=True, deadline=None, max_examples=150)
@given(FILES, st.integers(1, 40), st.integers(1, 12), st.booleans(), st.integers(0, 3))
def test_ranks_take_equal_steps_and_every_sample_once(sampler, files, size, world, drop, seed):
    catalog = catalog_of(files)
    shardings = [Sharding(size, drop, seed, rank, world) for rank in range(world)]
    ranks = [
        steps_of(sampler, catalog, sharding, interleave=1 + 3 * seed) for sharding in shardings
    ]
    whole, rest = divmod(catalog.size, size * world)
    assert {len(steps) for steps in ranks} == {whole if drop else whole + bool(rest)}
    assert all(len(step.ids) == size for steps in ranks for step in steps)
    slots = [id_ for steps in ranks for id_ in flat(steps)]
    if drop:
        assert len(set(slots) & set(range(catalog.size))) == len(slots)
    else:
        assert sorted(slots) == [PADDING] * (len(slots) - catalog.size) + list(range(catalog.size))
    for steps in ranks:
        assert_chunks_feed_the_steps(steps, catalog)


@pytest.mark.parametrize("sampler", SAMPLERS)
@settings(derandomize=True, deadline=None, max_examples=100)
@given(FILES, st.integers(1, 9), st.integers(1, 3), st.floats(0, 1), st.integers(1, 6))
def test_resuming_gives_the_rest_and_reads_nothing_else(sampler, files, size, world, at, mix):
    catalog, sharding = catalog_of(files * 6), Sharding(size, rank=world - 1, world_size=world)
    steps = steps_of(sampler, catalog, sharding, interleave=mix)
    start = round(at * len(steps))
    resumed = steps_of(sampler, catalog, sharding, start=start, interleave=mix)
    assert flat(resumed) == flat(steps[start:])
    assert_chunks_feed_the_steps(resumed, catalog)


def test_a_long_plan_is_seamless_and_holds_one_window():
    catalog = catalog_of([[15, 7, 22, 15]] * 400)
    steps = steps_of(Chunked, catalog, Sharding(32))
    assert sorted(flat(steps))[-catalog.size :] == list(range(catalog.size))
    assert flat(steps_of(Chunked, catalog, Sharding(32), start=301)) == flat(steps[301:])
    held = np.cumsum([sum(len(chunk.ids) for chunk in step.chunks) - 32 for step in steps])
    assert held.max() <= Chunked(ChunkedConfig("", "", 24), catalog, Sharding(32)).footprint.window


@pytest.mark.parametrize("sampler", [Chunked, Distributed])
def test_order_depends_on_seed_and_epoch(sampler):
    catalog = catalog_of([[15] * 4] * 8)
    orders = [
        tuple(flat(steps_of(sampler, catalog, Sharding(8, seed=seed), epoch)))
        for seed, epoch in [(0, 0), (0, 0), (0, 1), (7, 0)]
    ]
    assert orders[0] == orders[1]
    assert len(set(orders)) == 3


def test_distributed_has_the_order_of_torchs_sampler():
    for rank in range(3):
        torch_sampler = DistributedSampler(range(100), num_replicas=3, rank=rank, seed=5)
        torch_sampler.set_epoch(2)
        expected = list(torch_sampler)
        if rank > 0:
            expected[-1] = PADDING  # where torch repeats a sample
        sharding = Sharding(34, seed=5, rank=rank, world_size=3)
        assert flat(steps_of(Distributed, catalog_of([[100]]), sharding, epoch=2)) == expected


def test_sequential_is_in_order():
    steps = steps_of(Sequential, catalog_of([[3, 4], [2]]), Sharding(5))
    assert flat(steps) == [*range(9), PADDING]


@pytest.mark.parametrize("chunks", [[15], [15, 15], [15, 7], [15] * 20, [63, 62, 63, 62, 50]])
@pytest.mark.parametrize("files", [16, 40])
def test_a_batch_of_32_draws_on_8_files(files, chunks):
    catalog = catalog_of([chunks] * files)
    for epoch in range(5):
        for step in steps_of(Chunked, catalog, Sharding(32, drop_last=True), epoch):
            assert len(set(step.ids // sum(chunks))) >= 8
