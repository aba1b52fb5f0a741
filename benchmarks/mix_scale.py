"""Measure balance and packing, and the time and memory for mixes of millions of rows."""

import json
import time
from itertools import islice

import numpy as np
import psutil

from benchmarks.rig import DATA, Claim, in_fresh_process, peak_bytes
from harness.config.compose import compose
from harness.loading.plan import PADDING, Catalog, Packing, Sharding
from harness.loading.samplers.choose import build_sampler
from harness.results.statistics import idle_share
from tests.support.mixes import chat

LENGTH, RANKS, BATCH = 32768, 8, 4


def catalog_of(rows, packed):
    """Return rows of log-normal length, median 600, of which a fifth add a 720p image's tiles."""
    random, costs = np.random.default_rng(0), np.empty(rows, np.int32)
    for part in np.array_split(costs, 50):
        text = random.lognormal(np.log(600), 1, len(part))
        part[:] = (text + 7 * 1024 * (random.random(len(part)) < 0.2)).clip(1, LENGTH)
    return Catalog(
        rows, 1, "", chunk_size=4, costs=costs, packing=Packing(LENGTH) if packed else None
    )


def batches_of(sampler, catalog, epoch=0):
    config = compose([f"sampler={sampler}"]).sampler
    shardings = [Sharding(BATCH, rank=rank, world_size=RANKS) for rank in range(RANKS)]
    plans = [build_sampler(config, catalog, sharding).plan(epoch) for sharding in shardings]
    return [[step.ids[step.ids != PADDING] for step in plan.walk(0)] for plan in plans]


def plan_50_million():
    """Return the seconds and the peak GB that one rank takes to plan an epoch."""
    catalog = catalog_of(50_000_000, packed=True)
    config = compose(["sampler=flop_balance"]).sampler
    began = time.perf_counter()
    sampler = build_sampler(config, catalog, Sharding(BATCH, rank=17, world_size=64))
    for _ in sampler.plan(0).walk(0):
        pass
    return time.perf_counter() - began, peak_bytes() / 1e9


def mix_of(rows, ratio=1):
    folder = DATA / f"mix-{rows}"
    if not (folder / "rows.jsonl").exists():
        folder.mkdir(parents=True, exist_ok=True)
        lines = (
            json.dumps(chat(f"question {n}", "answer " * (n % 40))) + "\n" for n in range(rows)
        )
        (folder / "rows.jsonl").write_text("".join(lines))
    (folder / "mix.yaml").write_text(
        f"dataset: {{chat: {{ratio: {ratio}, data_paths: [rows.jsonl]}}}}"
    )
    return folder / "mix.yaml"


def open_mix(mix):
    """Return the seconds to open a mix packed, and a worker's private MB after 10,000 rows."""
    from harness import open_loader

    began = time.perf_counter()
    with open_loader(
        "data=zoe_mix", f"data.path={mix}", "data.pack=across", "data.tokenizer=bytes"
    ) as loader:
        seconds = time.perf_counter() - began
        list(map(len, islice(loader, 15)))
        # Dirty pages only: the mapped rows are the page cache's, whoever touches them.
        workers = [child.memory_maps() for child in psutil.Process().children()]
        return seconds, max(sum(region.private_dirty for region in maps) for maps in workers) / 1e6


def claims():
    catalog = catalog_of(100_000, packed=False)
    plans = {name: batches_of(name, catalog) for name in ("distributed", "flop_balance")}
    idle = {
        name: idle_share([[catalog.costs[b].sum() for b in r] for r in plans[name]])
        for name in plans
    }
    print(f"        distributed leaves ranks idle {idle['distributed']:.1%} of the time")
    yield Claim("flop_balance: idle share", idle["flop_balance"], at_most=0.05)
    epochs = plans["flop_balance"], batches_of("flop_balance", catalog, epoch=1)
    first, second = ({frozenset(batch) for rank in ranks for batch in rank} for ranks in epochs)
    yield Claim(
        "share of its batches that recur next epoch", len(first & second) / len(first), at_most=0.01
    )
    steps = len(batches_of("chunked", catalog_of(100_000, packed=True))[0])
    yield Claim(
        "pack=across: share filled", catalog.costs.sum() / (steps * RANKS * BATCH * LENGTH), 0.95
    )

    seconds, gigabytes = in_fresh_process(plan_50_million)
    yield Claim("seconds to pack, balance and plan 50 million rows", seconds, at_most=60)
    yield Claim("GB to do so", gigabytes, at_most=4)

    _, small = in_fresh_process(open_mix, mix_of(20_000))
    in_fresh_process(open_mix, mix_of(1_000_000))
    seconds, large = in_fresh_process(open_mix, mix_of(1_000_000))
    yield Claim("seconds to open a cached million rows, packed", seconds, at_most=5)
    _, huge = in_fresh_process(open_mix, mix_of(1_000_000, ratio=8))
    print(f"        a worker's MB: {small:.0f} at 20,000 rows, {large:.0f} at 1M, {huge:.0f} at 8M")
    yield Claim("a worker's memory at 8 million rows / at 1 million", huge / large, at_most=1.2)
    seconds, _ = in_fresh_process(open_mix, mix_of(1_000_000, ratio=0.9))
    yield Claim("seconds to open it after a change of ratio", seconds, at_most=5)
