import json
import os
import shutil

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


def test_paths_start_from_the_media_root(meta):
    moved = meta.parent / "meta_info" / meta.name
    moved.parent.mkdir()
    shutil.copy(meta, moved)
    with pytest.raises(HarnessError, match="meta_info"):
        motion_loader(moved)
    with pytest.raises(HarnessError, match=r"data\.media_root: .* is not a folder"):
        motion_loader(moved, f"data.media_root={meta}")
    with motion_loader(moved, f"data.media_root={meta.parent}") as loader:
        assert loader.describe(0)["motion_path"] == str(meta.with_name("1.pt"))


def test_a_batch_is_standardised_padded_and_masked(meta):
    mean, std = np.arange(276, dtype=np.float32), np.full(276, 2, np.float32)
    np.save(meta.with_name("mean.npy"), mean)
    np.save(meta.with_name("std.npy"), std)
    statistics = [f"data.{name}_path={meta.with_name(name + '.npy')}" for name in ("mean", "std")]
    with motion_loader(meta, "sampler=sequential", "padding=mask", *statistics) as loader:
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
        pytest.param("dali_gpu", marks=[pytest.mark.dali, pytest.mark.gpu]),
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
    with motion_loader(meta, "data.split=test", "padding=mask") as loader:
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


def delivered_rows(loader):
    return sorted({loader.describe(id_)["row"] for id_ in real_ids(loader)})


def spoil(path, width, value):
    values = np.ones((77, width))
    values[3, 7] = value
    np.save(path, values)


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e300])
@pytest.mark.parametrize(
    ("key", "width"), [("motion_path", 276), ("ref_motion_path", 276), ("prompt_emb_path", 4096)]
)
def test_a_value_that_is_not_finite_is_never_delivered(meta, key, width, value):
    spoil(meta.with_name("bad.npy"), width, value)
    records = json.loads(meta.read_text("utf-8-sig"))
    records[2][key] = "bad.npy"
    meta.write_text(json.dumps(records))
    with pytest.raises(HarnessError, match=r"row 2: .*bad\.npy holds NaN.*\[3, 7\]"):
        with motion_loader(meta) as loader:
            list(loader)
    with motion_loader(meta, "data.on_error=skip") as loader:
        assert delivered_rows(loader) == [1, 3, 5]
        assert list(loader.skipped) == [f"{meta} row 2"]


def test_a_motion_that_overflows_when_it_is_standardised_is_bad(meta):
    spoil(meta.with_name("2.npy"), 276, 1e38)
    np.save(std := meta.with_name("std.npy"), np.full(276, 1e-3))
    with motion_loader(meta, f"data.std_path={std}", "data.on_error=skip") as loader:
        assert delivered_rows(loader) == [1, 3, 5]
        assert "standardised" in loader.skipped[f"{meta} row 2"]


@pytest.mark.parametrize(
    ("key", "value"), [("mean", np.nan), ("mean", 1e300), ("std", np.inf), ("std", -1)]
)
def test_a_bad_mean_or_deviation_is_refused(meta, key, value):
    np.save(path := meta.with_name("statistic.npy"), np.full(276, value))
    with pytest.raises(HarnessError, match=rf"data\.{key}_path: .*statistic\.npy holds"):
        motion_loader(meta, f"data.{key}_path={path}")


@pytest.mark.parametrize("damage", [slice(0, 4), slice(-4, None)], ids=["header", "nan"])
def test_a_repair_that_keeps_size_and_time_is_noticed(meta, damage):
    path = meta.with_name("2.npy")
    good, damaged = path.read_bytes(), bytearray(path.read_bytes())
    damaged[damage] = np.float32("nan").tobytes()
    for content, rows in ((damaged, [1, 3, 5]), (good, [1, 2, 3, 5])):
        path.write_bytes(content)
        os.utime(path, (1, 1))
        with motion_loader(meta, "data.on_error=skip") as loader:
            assert delivered_rows(loader) == rows


def test_a_scan_lists_motions_and_embeddings_with_nan(meta, tmp_path):
    spoil(meta.with_name("2.npy"), 276, np.nan)
    torch.save(torch.full((2, 4096), torch.nan), meta.with_name("e3.pt"))
    scanned = run(tmp_path, "task=scan", "data=motion", f"data.path={meta}", "backend.workers=0")
    assert sorted(scanned.result["details"]["bad_files"]) == [f"{meta} row 2", f"{meta} row 3"]


def test_the_prompts_embedding_is_not_guessed_among_several(meta):
    record = {"negative_emb_path": "e0.pt", "motion_path": "2.npy"}
    others = [{"prompt_emb_path": "e2.pt"}, {"text_emb_path": "e2.pt"}]
    meta.write_text(json.dumps([record | other for other in others]))
    with motion_loader(meta, "data.on_error=skip") as loader:
        (batch,) = loader
        assert "several embeddings" in loader.skipped[f"{meta} row 1"]
    assert (batch["prompt_emb"][0] == 2).all()


def test_a_state_is_accepted_for_a_copy_and_refused_for_other_records(meta, tmp_path_factory):
    np.save(meta.with_name("twin.npy"), -motion(2))
    records = [{"motion_path": name, "prompt_emb_path": "e1.pt"} for name in ("2.npy", "twin.npy")]
    meta.write_text(json.dumps(records))
    with motion_loader(meta) as loader:
        state = loader.state_dict()
    copy = shutil.copytree(meta.parent, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)
    with motion_loader((copy / meta.name).rename(copy / "renamed.json")) as loader:
        loader.load_state_dict(state)

    meta.write_text(json.dumps(records[::-1]))
    np.save(copy / "twin.npy", 2 * motion(2))
    for path in (meta, copy / "renamed.json"):
        with motion_loader(path) as loader, pytest.raises(HarnessError, match="another data"):
            loader.load_state_dict(state)


def test_a_state_of_version_1_resumes_past_a_motion_with_nan(meta):
    options = "batch_size=2", "sampler=sequential", "data.on_error=skip"
    with motion_loader(meta, *options) as loader:
        next(iter(loader))
        state = loader.state_dict() | {"version": 1}
        (state["fingerprint"]["data"],) = loader.workload.v1_fingerprints()
    spoil(meta.with_name("2.npy"), 276, np.nan)
    with motion_loader(meta, *options) as loader:
        loader.load_state_dict(state)
        assert delivered_rows(loader) == [3, 5]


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
