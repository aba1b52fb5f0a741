import json
import os

import numpy as np
import pytest
import torch

from harness import HarnessError, open_loader
from tests.support.command import run
from tests.support.loading import real_ids
from tests.support.mixes import assert_same_batches

FRAMES = [39, 40, 77, 200, 201, 120]


def motion(number):
    return np.random.default_rng(number).normal(size=(FRAMES[number], 276)).astype(np.float32)


@pytest.fixture
def meta(tmp_path):
    records = []
    for number in range(len(FRAMES)):
        torch.save({"motion": torch.from_numpy(motion(number))}, tmp_path / f"{number}.pt")
        np.save(tmp_path / f"{number}.npy", motion(number))
        torch.save(
            torch.full((1, number + 1, 4096), number, dtype=torch.bfloat16),
            tmp_path / f"e{number}.pt",
        )
        path = f"{number}.pt" if number % 2 else f"{number}.npy"
        records.append(
            {"motion_path": path, "caption": f"走 {number}", "prompt_emb_path": f"e{number}.pt"}
        )
    records[2]["ref_motion_path"] = "5.npy"
    (tmp_path / "meta.json").write_text(json.dumps(records, indent=1), "utf-8-sig", newline="\r\n")
    return tmp_path / "meta.json"


def motion_loader(path, *overrides, **ranks):
    basics = "data=motion", f"data.path={path}", "batch_size=5", "backend.workers=0"
    device = [] if "backend=dali_gpu" in overrides else ["device=cpu"]
    return open_loader(*basics, *device, *overrides, **ranks)


def test_a_batch_is_standardised_padded_and_masked(meta):
    mean, std = np.arange(276, dtype=np.float32), np.full(276, 2, np.float32)
    np.save(meta.with_name("mean.npy"), mean)
    np.save(meta.with_name("std.npy"), std)
    statistics = [f"data.{name}_path={meta.with_name(name + '.npy')}" for name in ("mean", "std")]
    with motion_loader(meta, "sampler=sequential", *statistics) as loader:
        (batch,) = loader
        assert loader.notes.details["records_out_of_range"] == 2
        assert loader.describe(1)["caption"] == "走 2"
    assert batch["sample_id"].tolist() == [0, 1, 2, 3, -1]
    for slot, (number, reference) in enumerate([(1, 1), (2, 5), (3, 3), (5, 5)]):
        whole = (motion(reference) - mean) / std
        expected = {
            "motion": (motion(number) - mean) / std,
            "ref_motion": np.hstack([whole[:, :126], whole[:, 258:270]]),
            "prompt_emb": np.full((number + 1, 4096), number),
        }
        for key, values in expected.items():
            assert np.array_equal(batch[key][slot][batch[f"{key}_mask"][slot]], values)
    for key, shape in {
        "motion": (200, 276),
        "ref_motion": (200, 138),
        "prompt_emb": (6, 4096),
    }.items():
        assert batch[key].shape == (5, *shape)
        assert not batch[key][~batch[f"{key}_mask"]].any()
        assert not batch[f"{key}_mask"][4].any()


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("dali_cpu", marks=pytest.mark.dali),
        pytest.param("dali_gpu", marks=pytest.mark.gpu),
    ],
)
def test_repeated_files_on_every_backend(meta, backend):
    options = (
        f"[{meta},{meta}]",
        "data.duplicate_meta=[3,1]",
        "sampler=flop_balance",
        "backend.workers=2",
    )
    with motion_loader(*options) as loader:
        expected = list(loader)
    assert sorted(real_ids(expected)) == list(range(16))
    with motion_loader(*options, f"backend={backend}") as loader:
        assert_same_batches(list(loader), expected)
        assert loader.notes.details["dali_stages"] == "transport only"


def test_the_test_split_is_in_order_and_never_for_training(meta):
    records = [
        {"prompt": "a", "global_id": 7},
        {"prompt": "b", "global_id": "x", "motion_path": "0.npy"},
    ]
    meta.write_text(json.dumps(records * 2))
    with motion_loader(meta, "data.split=test") as loader:
        for _ in range(2):
            (batch,) = loader
            assert batch["sample_id"].tolist() == [0, 1, 2, 3, -1]
        assert [loader.describe(id_)["global_id"] for id_ in range(2)] == ["7", "x"]
    assert batch["motion_mask"].sum(dim=1).tolist() == [100, 39, 100, 39, 0]
    assert not batch["motion"][0].any()
    with pytest.raises(HarnessError, match=r"data\.split=test"):
        motion_loader(meta)
    with pytest.raises(HarnessError, match="in order and whole"):
        motion_loader(meta, "data.split=test", "sampler=distributed")


def test_bad_records_are_named_and_pickled_code_never_runs(meta):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(meta.with_name("ran")),)

    with motion_loader(meta) as loader:
        assert loader.workload.catalog.size == 4
    torch.save(Planted(), meta.with_name("1.pt"))
    np.save(meta.with_name("2.npy"), np.array([Planted()]))
    np.save(meta.with_name("4.npy"), np.zeros((50, 3)))
    meta.with_name("e3.pt").unlink()
    with pytest.raises(
        HarnessError, match=r"(?s)row 1: .*pickled.*row 2: .*row 4: .*shape \[50, 3\]"
    ):
        motion_loader(meta)
    with motion_loader(meta, "data.on_error=skip") as loader:
        assert [loader.describe(id_)["row"] for id_ in real_ids(loader)] == [5]
        assert loader.skipped[f"{meta} row 3"].endswith("e3.pt is missing")
    assert not meta.with_name("ran").exists()


@pytest.mark.slow
def test_generated_motions_through_the_command(tmp_path):
    overrides = (
        "data=motion",
        "data.limit=40",
        "batch_size=4",
        "measure.epochs=1",
        "measure.repeats=1",
    )
    command = run(tmp_path, *overrides, "sampler=flop_balance")
    result = command.result
    assert result["audit"]["verdict"] == "pass"
    assert result["audit"]["delivered"] + result["details"]["records_out_of_range"] == 40
    assert 0 < result["metrics"]["padding_share"] < 0.5
    assert "data.limit=40 of 256 records" in command.output
