"""Whole epochs of a mix: packed, balanced, resumed, and on every backend."""

import json
import pickle
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch

from harness import HarnessError
from harness.loading.plan import Chunk
from tests.support.command import run
from tests.support.loading import CPU_BACKENDS
from tests.support.mixes import (
    SMALL,
    assert_same_batches,
    chat,
    mix_loader,
    write_image,
    write_lines,
)

DALI = [
    pytest.param("dali_cpu", marks=pytest.mark.dali),
    pytest.param("dali_gpu", marks=[pytest.mark.dali, pytest.mark.gpu]),
]
BUCKETS = "sampler=flop_balance", "sampler.buckets=[[16,32,1],[32,64,1],[32,16,1],[16,16,1]]"


def unpacked(batches):
    """Return each row's tokens, labels, tiles and audio slots, by id."""
    rows = {}
    for batch in batches:
        for slot, ids in enumerate(
            batch["sample_id"].reshape(len(batch["input_ids"]), -1).tolist()
        ):
            bounds = batch["cu_seqlens"][slot].tolist()
            assert batch["attention_mask"][slot].sum() == bounds[-1]
            assert not batch["input_ids"][slot, bounds[-1] :].any()
            assert (batch["labels"][slot, bounds[-1] :] == -100).all()
            for id_, first, end in zip(ids, bounds, bounds[1:], strict=False):
                assert (id_ >= 0) == (end > first)
                assert id_ not in rows
                tiles, slots = (
                    (at[:, 0] == slot) & (first <= at[:, 1]) & (at[:, 1] < end)
                    for at in (batch["image_positions"], batch["audio_positions"])
                )
                if id_ >= 0:
                    text = [batch[key][slot, first:end] for key in ("input_ids", "labels")]
                    rows[id_] = [
                        part.tolist() for part in (*text, batch["images"][tiles], slots.sum())
                    ]
    return rows


@pytest.mark.parametrize(
    "sampler",
    [
        "chunked",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("distributed", "sequential", "flop_balance")
        ),
    ],
)
@pytest.mark.parametrize("pack", ["source", "across"])
def test_unpacking_an_epoch_gives_back_each_row_once(mix, pack, sampler):
    options = "data.cu_seqlens=true", "data.shift_token=true", "batch_size=2"
    with mix_loader(mix, *options) as loader:
        expected = unpacked(loader)
    batches = []
    for rank in range(2):
        packed = f"data.pack={pack}", f"sampler={sampler}"
        with mix_loader(mix, *options, *packed, rank=rank, world_size=2) as loader:
            loader.set_epoch(1)
            batches += loader
    assert len(batches) == 2 * len(loader) < 10
    assert unpacked(batches) == expected
    assert sorted(expected) == list(range(37))
    sequences = [ids[ids >= 0] for batch in batches for ids in batch["sample_id"]]
    most_sources = max(len({loader.describe(id_)["source"] for id_ in ids}) for ids in sequences)
    assert most_sources == (1 if pack == "source" else 2)


def test_every_batch_has_the_same_keys_and_types_whatever_it_holds(mix):
    batches = []
    for rank in (0, 39):
        with mix_loader(mix, "batch_size=1", "padding=mask", rank=rank, world_size=40) as loader:
            batches += loader
    with mix_loader(mix, "batch_size=1") as loader:
        batches += loader
    assert batches[1]["sample_id"].tolist() == [-1]
    assert len({tuple((k, v.dtype, v.ndim) for k, v in batch.items()) for batch in batches}) == 1


@pytest.mark.parametrize("backend", DALI)
@pytest.mark.parametrize(
    "overrides",
    [
        ["data.pack=across"],
        pytest.param(
            ["data.process_type=dynamic", "data.normalize_type=siglip"], marks=pytest.mark.slow
        ),
        pytest.param(BUCKETS, marks=pytest.mark.slow),
    ],
    ids=["packed", "dynamic", "buckets"],
)
def test_backends_agree(mix, backend, overrides):
    with mix_loader(mix, *overrides, "backend.workers=2") as loader:
        expected = list(loader)
    with mix_loader(mix, *overrides, f"backend={backend}", "backend.workers=2") as loader:
        assert_same_batches(list(loader), expected, pixel_levels=3)
        stages = loader.notes.details["dali_stages"]
    assert stages.startswith(
        "transport only" if overrides is BUCKETS else "decode, resize and normalise"
    )


@pytest.mark.dali
def test_dali_really_decodes_and_a_bad_image_costs_only_its_row(tmp_path, monkeypatch):
    from harness.loading.data.zoe_mix import reading

    write_image(tmp_path / "good.png")
    data = write_image(tmp_path / "bad.png").read_bytes()
    (tmp_path / "bad.png").write_bytes(data[:60] + bytes(len(data) - 80) + data[-20:])
    path = write_lines(
        tmp_path / "a", [chat("<image>", image=f"{n}.png") for n in ("good", "bad", "good")]
    )
    monkeypatch.delattr(reading, "decode_image")
    overrides = "backend=dali_cpu", "backend.workers=1", "data.on_error=skip"
    with mix_loader(path, *overrides) as loader:
        for _ in range(2):
            assert [int((batch["sample_id"] >= 0).sum()) for batch in loader] == [2]
        assert list(loader.skipped) == [f"{path} row 1"]


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize(
    "overrides",
    [
        ["data.pack=across"],
        pytest.param([], marks=pytest.mark.slow),
        pytest.param(["sampler=flop_balance"], marks=pytest.mark.slow),
        pytest.param(BUCKETS, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_resume_is_exact(mix, backend, overrides):
    options = *overrides, f"backend={backend}", "batch_size=1", "backend.workers=1"
    with mix_loader(mix, *options, rank=1, world_size=2) as loader:
        loader.set_epoch(2)
        batches = iter(loader)
        list(islice(batches, 2))
        state, rest = json.loads(json.dumps(loader.state_dict())), list(batches)
    with mix_loader(mix, *options, rank=1, world_size=2) as loader:
        loader.load_state_dict(state)
        assert_same_batches(list(loader), rest)
    assert rest


def test_a_packed_state_is_refused_unpacked(mix):
    with mix_loader(mix, "data.pack=across") as packed, mix_loader(mix) as loader:
        with pytest.raises(HarnessError, match="another data"):
            loader.load_state_dict(packed.state_dict())


def test_a_spawned_worker_is_sent_nothing_that_grows_with_the_rows(tmp_path):
    sizes = []
    for rows in (10, 3000):
        with mix_loader(
            write_lines(tmp_path / f"{rows:04}", [chat("a")] * rows), "data.pack=across"
        ) as loader:
            sent = pickle.dumps(loader.workload)
        sizes.append(len(sent))
        received = pickle.loads(sent)
        assert received.describe(3) == loader.describe(3)
        assert received.read(Chunk(np.array([3]))).ids.tolist() == [3]
    assert sizes[1] - sizes[0] < 200


def test_buckets_replace_tiles_and_are_refused_where_they_cannot_work(mix):
    with mix_loader(mix, *BUCKETS, "batch_size=1") as loader:
        batches = list(loader)
    shapes = {tuple(batch["video"].shape[1:4]) for batch in batches}
    assert {(0, 0, 0), (1, 16, 32), (1, 16, 16)} <= shapes
    assert not any(len(batch["images"]) for batch in batches)
    assert sorted(torch.cat([batch["sample_id"] for batch in batches]).tolist()) == list(range(37))
    with pytest.raises(HarnessError, match="can't pack"):
        mix_loader(mix, *BUCKETS, "data.pack=across")
    with pytest.raises(HarnessError, match="only text"):
        mix_loader(mix.with_name("chat.jsonl"), *BUCKETS)


@pytest.mark.slow
@pytest.mark.dali
def test_through_the_command_on_two_ranks(tmp_path, mix):
    job = "data=zoe_mix", f"data.path={mix}", *SMALL, "data.pack=across", "batch_size=1", "ranks=2"
    command = run(
        tmp_path, *job, "backend=dali_cpu", "device=cpu", "measure.epochs=1", "measure.repeats=1"
    )
    result = command.result
    assert (result["audit"]["verdict"], result["audit"]["delivered"]) == ("pass", 37)
    counts = {name: tuple(rows.values()) for name, rows in result["details"]["sources"].items()}
    assert counts == {"chat": (15, 15), "media": (22, 22)}
    with mix_loader(mix) as loader:
        tokens = sum(int(batch["attention_mask"].sum()) for batch in loader)
    metrics, (trial,) = result["metrics"], result["trials"]
    assert metrics["tokens_per_s"] == pytest.approx(tokens / trial["seconds"])
    assert metrics["padding_share"] == pytest.approx(1 - tokens / (2 * trial["steps"] * 256))
    assert 0 < metrics["idle_share"] < 0.5
    assert "useful tokens/s" in command.output


@pytest.mark.slow
def test_the_generated_mix():
    from harness import open_loader

    with open_loader(
        "data=zoe_mix", "data.generated=true", "data.image_size=32", "backend.workers=0"
    ) as loader:
        sources = Counter(loader.describe(i)["source"] for i in range(loader.workload.catalog.size))
        assert next(iter(loader))["input_ids"].shape == (4, 32768)
    assert sources == {"chat": 260, "captions": 96, "video": 4, "speech": 24}


@pytest.mark.slow
@pytest.mark.dali
@pytest.mark.parametrize("pack", ["none", "across"])
def test_the_real_files(tmp_path, real_samples, pack):
    files = sorted((real_samples / "mix").glob("*.json"))
    (mix := tmp_path / "mix.yaml").write_text(
        json.dumps({"dataset": {f.stem: {"ratio": 1.5, "data_paths": [str(f)]} for f in files}})
    )
    options = f"data.pack={pack}", "data.image_size=224", "data.max_length=1024", "batch_size=2"
    delivered = Counter()
    for rank in range(2):
        epochs = []
        for backend in ("torch_loader", "dali_cpu"):
            reading = f"backend={backend}", "backend.workers=1"
            with mix_loader(mix, *options, *reading, rank=rank, world_size=2) as loader:
                batches = iter(loader)
                first, state, rest = next(batches), loader.state_dict(), list(batches)
                loader.load_state_dict(state)
                assert_same_batches(list(loader), rest)
                epochs.append([first, *rest])
        assert_same_batches(*epochs, pixel_levels=3)
        ids = torch.cat([batch["sample_id"].ravel() for batch in epochs[0]])
        delivered.update(loader.describe(id_)["source"] for id_ in ids[ids >= 0])
    assert delivered == {f.stem: len(json.loads(f.read_bytes())) * 3 // 2 for f in files}
