"""An epoch that is resized twice, at any steps, loses and repeats no sample."""

import json
from collections import Counter
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from harness.config.compose import compose
from harness.loading.plan import Catalog, Locality, Packing, Sharding
from harness.loading.resizing import resized_plan
from harness.loading.samplers.choose import build_sampler
from harness.system.errors import InputError

SAMPLERS = Path(__file__).parents[2] / "support/training.py"
STORED = Path(__file__).parents[2] / "formats/resized-orders-v1.json"
CASES = {
    "chunked": (["sampler=chunked"], ()),
    "chunked clips": (["sampler=chunked", "sampler.interleave=3"], ("locality",)),
    "distributed": (["sampler=distributed"], ()),
    "sequential": (["sampler=sequential"], ()),
    "sequential clips": (["sampler=sequential"], ("locality",)),
    "by cost": (["sampler=flop_balance"], ("costs",)),
    "buckets": (["sampler=flop_balance", "sampler.buckets=default"], ("extents",)),
    "packs": (["sampler=flop_balance"], ("costs", "packing")),
    "a user's": (["sampler=custom", f"sampler.target={SAMPLERS}:Shuffled"], ()),
}


def catalog_of(size, features):
    bounds = np.unique([0, size, *(np.arange(size) ** 2 * 7 % size)[: size // 5]])
    numbers = np.arange(size)
    parts = {
        "locality": Locality(bounds, np.arange(len(bounds) - 1) // 3),
        "costs": numbers * 37 % 50 + 1,
        "packing": Packing(100),
        "extents": np.array([[49, 480, 720], [9, 256, 256], [1, 720, 480]])[numbers % 3],
    }
    return Catalog(size, 1, "", chunk_size=4, **{name: parts[name] for name in features})


def plans_of(sampler_for, catalog, shape, entries):
    ranks = [Sharding(**shape, rank=rank) for rank in range(shape["world_size"])]
    if not entries:
        return [sampler_for(rank).plan(2) for rank in ranks]
    return [resized_plan(sampler_for, catalog, rank, 2, entries) for rank in ranks]


def delivered(plans, steps=None):
    """Return each sample with its shape, after checking that it is read before it is due."""
    samples = []
    for plan in plans:
        read = set()
        for step in islice(plan.walk(0), steps):
            read.update(id_ for chunk in step.chunks for id_ in chunk.ids.tolist())
            ids = step.ids[step.ids >= 0].tolist()
            assert read >= set(ids)
            samples += [(id_, step.shape) for id_ in ids]
    return samples


@pytest.mark.parametrize("case", CASES)
def test_resizing_twice_at_random_steps(case):
    overrides, features = CASES[case]
    config, random, trials = compose(overrides).sampler, np.random.default_rng(0), 0
    while trials < 25:
        catalog = catalog_of(int(random.integers(1, 400)), features)
        sampler_for = partial(build_sampler, config, catalog)
        drop_last, entries, seen, due = bool(random.random() < 0.3), [], [], None
        for is_last in (False, False, True):
            world_size, batch_size = random.integers(1, 7, 2).tolist()
            shape = {"batch_size": batch_size, "world_size": world_size, "drop_last": drop_last}
            try:
                plans = plans_of(sampler_for, catalog, shape, entries)
            except InputError:  # drop_last leaves no batch
                break
            (steps,) = {plan.steps for plan in plans}
            due = due or delivered(plans)
            taken = steps if is_last or not steps else int(random.integers(1, steps + 1))
            seen += delivered(plans, taken)
            entries += [[world_size, batch_size, taken]] if taken else []
        else:
            assert Counter(seen) == Counter(due) and len(set(seen)) == len(seen)
            assert drop_last or len(seen) == catalog.size
            trials += 1


def resized_order(case):
    overrides, features = CASES[case]
    catalog = catalog_of(90, features)
    sampler_for = partial(build_sampler, compose(overrides).sampler, catalog)
    plans = plans_of(
        sampler_for, catalog, {"batch_size": 5, "world_size": 2}, [[3, 2, 2], [1, 4, 3]]
    )
    return [step.ids.ravel().tolist() for step in plans[1].walk(0)]


@pytest.mark.parametrize("case", [case for case in CASES if case != "a user's"])
def test_a_resized_state_keeps_its_meaning(case):
    assert resized_order(case) == json.loads(STORED.read_text())[case]
