"""Plans for data with no locality: balanced, packed or bucketed."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import HarnessError
from harness.config.compose import compose
from harness.loading.plan import PADDING, Catalog, Packing, Sharding
from harness.loading.samplers.choose import build_sampler
from harness.loading.samplers.config import (
    DEFAULT_BUCKETS,
    Bucket,
    ChunkedConfig,
    FlopBalanceConfig,
    SamplerConfig,
)
from harness.loading.samplers.flop_balance import choices
from harness.loading.samplers.packing import pack
from harness.loading.shuffle import permute
from harness.results.statistics import idle_share
from tests.support.loading import CPU_BACKENDS, small_loader
from tests.support.videos import read_marks, write_video

BALANCED = "harness.loading.samplers.flop_balance.flop_balance", "flop_balance"
CONFIGS = {
    "chunked": ChunkedConfig("harness.loading.samplers.chunked.Chunked", "chunked", 24),
    "distributed": SamplerConfig("harness.loading.samplers.listed.Distributed", "distributed"),
    "sequential": SamplerConfig("harness.loading.samplers.listed.Sequential", "sequential"),
    "flop_balance": FlopBalanceConfig(*BALANCED, None),
    "buckets": FlopBalanceConfig(*BALANCED, "default"),
}
SAMPLERS_AND_PACKINGS = [
    (name, packing)
    for name in CONFIGS
    for packing in (None, "across", "source")
    if name != "buckets" or packing is None
]
TABLE = [Bucket(*entry) for entry in DEFAULT_BUCKETS]
EXTENTS = np.array([(60, 720, 1280), (1, 300, 300), (20, 1280, 720), (0, 0, 0)])


def catalog_of(costs, packing=None):
    """Return a catalog with these costs. `packing` is None, "across" or "source" (in groups)."""
    costs = np.array(costs, np.int32)
    groups = (costs % 3).astype(np.int32) if packing == "source" else None
    capacity = 100 if costs.max() <= 100 else 32768
    return Catalog(
        size=len(costs),
        sample_bytes=1,
        fingerprint="",
        chunk_size=3,
        costs=costs,
        packing=Packing(capacity, groups) if packing else None,
        extents=EXTENTS[np.arange(len(costs)) % 4],
    )


def ranks_of(name, catalog, size, world, epoch=0, drop=False):
    """Return each rank's steps in one epoch of the sampler with this name."""
    shardings = [Sharding(size, drop, 0, rank, world) for rank in range(world)]
    return [list(build_sampler(CONFIGS[name], catalog, s).plan(epoch).walk(0)) for s in shardings]


def log_normal(rows):
    random = np.random.default_rng(0)
    text = random.lognormal(np.log(600), 1, rows)
    return (text + 7 * 1024 * (random.random(rows) < 0.2)).clip(1, 32768)


@pytest.mark.parametrize(("name", "packing"), SAMPLERS_AND_PACKINGS)
@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.integers(0, 100), min_size=1, max_size=120), st.integers(1, 6), st.integers(1, 7)
)
def test_ranks_take_equal_steps_and_every_sample_once(name, packing, costs, size, world):
    catalog = catalog_of(costs, packing)
    ranks = ranks_of(name, catalog, size, world, epoch=1)
    sampler = build_sampler(CONFIGS[name], catalog, Sharding(size, world_size=world))
    assert {len(steps) for steps in ranks} == {sampler.steps}
    ids = [id_ for steps in ranks for step in steps for id_ in step.ids.ravel().tolist()]
    assert sorted(id_ for id_ in ids if id_ != PADDING) == list(range(len(costs)))
    for together in zip(*ranks, strict=True):
        assert len({step.shape for step in together}) == 1
        assert any((step.ids != PADDING).any() for step in together)
        for step in together:
            read = [id_ for chunk in step.chunks for id_ in chunk.ids.tolist()]
            assert (len(step.ids), read) == (size, step.ids[step.ids != PADDING].tolist())
            if packing:
                for slot in step.ids:
                    slot_costs = catalog.costs[slot[slot != PADDING]]
                    assert slot_costs.sum() <= 100
                    assert packing == "across" or len(set(slot_costs % 3)) <= 1
    middle = sampler.steps // 2
    resumed = [step.ids.tolist() for step in sampler.plan(1).walk(middle)]
    assert resumed == [step.ids.tolist() for step in ranks[0][middle:]]


@pytest.mark.parametrize("name", ["flop_balance", "buckets"])
def test_drop_last_drops_other_samples_each_epoch(name):
    dropped = []
    for epoch in range(2):
        ranks = ranks_of(name, catalog_of(np.arange(203) % 100), 4, 2, epoch, drop=True)
        ids = np.concatenate([step.ids for steps in ranks for step in steps]).tolist()
        assert len(set(ids) - {PADDING}) == len(ids)
        dropped.append(set(range(203)) - set(ids))
    assert dropped[0] != dropped[1]


@pytest.mark.parametrize("size", [1, 8])
def test_balance_removes_idling_and_still_changes_the_batches(size):
    catalog = catalog_of(log_normal(8000))

    def idle_and_batches(name, epoch):
        ranks = ranks_of(name, catalog, size, 8, epoch)
        costs = [[catalog.costs[step.ids].sum() for step in steps] for steps in ranks]
        global_batches = {
            frozenset(np.concatenate([step.ids for step in together]))
            for together in zip(*ranks, strict=True)
        }
        return idle_share(costs), global_batches

    (idle, first), (_, second) = (idle_and_batches("flop_balance", epoch) for epoch in range(2))
    assert idle < 0.05 < 0.3 < idle_and_batches("distributed", 0)[0]
    assert len(first & second) < 0.02 * len(first)


def test_the_idle_share_is_one_less_the_mean_over_the_mean_greatest():
    assert idle_share([[1, 4], [3, 4]]) == pytest.approx(1 - 3 / 3.5)


def test_packs_are_nearly_full_and_change_between_epochs():
    catalog = catalog_of(log_normal(20_000), "across")
    first, second = (ranks_of("chunked", catalog, 1, 1, epoch)[0] for epoch in range(2))
    assert catalog.costs.sum() / (len(first) * 32768) > 0.97
    packs = [{frozenset(step.ids[0].tolist()) for step in steps} for steps in (first, second)]
    assert len(packs[0] & packs[1]) < 0.05 * len(first)


@pytest.mark.parametrize(
    ("lengths", "count"), [([60] * 999, 999), ([30] * 999, 333), ([60, 40] * 500, 500)]
)
def test_awkward_lengths_pack_as_well_as_they_can(lengths, count):
    assert pack(np.sort(lengths)[::-1], 100)[1] == count


@pytest.mark.parametrize("count", [1, 2, 17, 1000, 4097])
def test_an_unstored_permutation_is_one(count):
    assert sorted(permute(np.arange(count), count, 0)) == list(range(count))


@pytest.mark.parametrize(
    ("extent", "shapes"),
    [
        ((100, 720, 1280), {(49, 240, 352): 0.2, (49, 352, 528): 0.5, (49, 480, 720): 0.3}),
        ((24, 600, 400), {(17, 352, 240): 0.2, (17, 528, 352): 0.5}),
        ((1, 100, 100), {(1, 256, 256): 0.2}),
    ],
)
def test_a_sources_buckets(extent, shapes):
    assert choices(TABLE, extent) == shapes


def test_a_large_bucket_gets_fewer_frames():
    assert list(choices([Bucket(720, 1280, 1)], (100, 720, 1280))) == [(17, 720, 1280)]


def test_buckets_follow_their_weights_change_each_epoch_and_join_when_small():
    def shapes(rows, size, epoch=0):
        catalog = Catalog(rows, 1, "", extents=np.tile([49, 720, 1280], (rows, 1)))
        (steps,) = ranks_of("buckets", catalog, size, 1, epoch)
        return {id_: step.shape[1] for step in steps for id_ in step.ids.tolist() if id_ >= 0}

    assert Counter(shapes(1000, 4).values()) == {240: 200, 352: 500, 480: 300}
    assert shapes(1000, 4) != shapes(1000, 4, epoch=1)
    assert Counter(shapes(20, 8).values()) == {240: 4, 352: 16}


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_bucketed_clips_have_their_steps_shape_and_the_right_frames(tmp_path, backend):
    write_video(tmp_path / "videos/a.mp4", 200, rotation=90, codec="libvpx-vp9")
    (tmp_path / "t.yaml").write_text("- [32, 64, 1]\n- [64, 128, 1]\n- [64, 32, 1]\n- [99, 198, 1]")
    overrides = "sampler=flop_balance", f"sampler.buckets={tmp_path / 't.yaml'}", "batch_size=2"
    with small_loader(tmp_path / "videos", *overrides, f"backend={backend}") as loader:
        batches = list(loader)
    assert {batch["video"].shape for batch in batches} == {(2, 49, 32, 64, 3), (2, 49, 64, 128, 3)}
    for batch in batches:
        for id_, clip in zip(batch["sample_id"], batch["video"], strict=True):
            assert [read_marks(frame)[1] for frame in clip] == loader.describe(id_)["frames"]


@pytest.mark.parametrize("table", ["[[8,8,1]]", "[[64,64]]", "[[64,64,0]]", "3", "no-such.yaml"])
def test_a_bad_table_is_refused(table):
    with pytest.raises(HarnessError):
        compose(["sampler=flop_balance", f"sampler.buckets={table}"])


def current_orders():
    """Return a little of every order. A checkpoint is a position in one, so none may change."""
    orders = {"permutation": permute(np.arange(12), 1000, "mix", 0).tolist()}
    for name, packing in SAMPLERS_AND_PACKINGS:
        steps = ranks_of(name, catalog_of(np.arange(150) * 37 % 61, packing), 2, 3, epoch=2)[1]
        orders[f"{name}, packed {packing}"] = [step.ids.tolist() for step in steps[1:4]]
    return orders


def test_the_orders_of_version_1_stand():
    stored = Path(__file__).parents[2] / "formats/orders-v1.json"
    assert current_orders() == json.loads(stored.read_text())
