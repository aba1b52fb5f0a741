import json
import shutil
from itertools import islice

import pytest
import torch

from harness import HarnessError
from harness.loading.backends import torch_loader
from harness.loading.state import from_state
from tests.support.loading import CPU_BACKENDS, ids_of, small_loader


def stored(state):
    return json.loads(json.dumps(state))


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("sampler", ["chunked", "distributed", "sequential"])
def test_resume_is_exact_on_another_backend_with_other_workers(h264, backend, sampler):
    common = h264, f"sampler={sampler}", "batch_size=4"
    with small_loader(*common, "backend.workers=1", rank=1, world_size=2) as loader:
        loader.set_epoch(3)
        states, epoch = [stored(loader.state_dict())], []
        for batch in loader:
            epoch.append(batch)
            states.append(stored(loader.state_dict()))
        after, following = stored(loader.state_dict()), list(loader)
    with small_loader(*common, f"backend={backend}", rank=1, world_size=2) as loader:
        for taken in (0, 3, len(epoch)):
            loader.load_state_dict(states[taken])
            loader.set_epoch(3)
            rest = list(loader)
            assert ids_of(rest) == ids_of(epoch[taken:])
            assert all(map(torch.equal, *([b["video"] for b in e] for e in (rest, epoch[taken:]))))
        assert ids_of(loader) == ids_of(following)
        loader.load_state_dict(after)
        assert ids_of(loader) == ids_of(following)

        loader.load_state_dict(states[2])
        next(iter(loader))
        assert stored(loader.state_dict()) == states[3]


@pytest.mark.dali
@pytest.mark.parametrize("drop_last", [False, True])
def test_native_resume_is_exact_across_epochs(vp9, drop_last):
    native = vp9, "sampler=native", "backend=dali_cpu", f"drop_last={drop_last}"
    with small_loader(*native, rank=1, world_size=3) as loader:
        list(loader)
        batches = iter(loader)
        next(batches)
        state, expected = stored(loader.state_dict()), [ids_of(batches), ids_of(loader)]
    with small_loader(*native, rank=1, world_size=3) as loader:
        loader.load_state_dict(state)
        assert [ids_of(loader), ids_of(loader)] == expected


def test_resuming_reads_only_what_is_left(h264, monkeypatch):
    with small_loader(h264, "backend.workers=0") as loader:
        list(islice(loader, 6))
        loader.load_state_dict(loader.state_dict())
        read, real = [], torch_loader.read_chunk
        monkeypatch.setattr(
            torch_loader, "read_chunk", lambda w, r: read.extend(r.ids) or real(w, r)
        )
        list(loader)
    assert len(read) == 62 - 6 * 8


@pytest.mark.parametrize(
    ("overrides", "ranks", "named"),
    [
        (["seed=1"], {}, r"seed \(0 then, 1 now\)"),
        (["batch_size=4"], {}, "batch_size"),
        (["data.limit=3"], {}, "data"),
        (["data.stride=2"], {}, "data"),
        (["sampler=distributed"], {}, "sampler"),
        ([], {"rank": 0, "world_size": 2}, "world_size"),
    ],
)
def test_a_state_of_other_work_is_refused_by_name(h264, overrides, ranks, named):
    with small_loader(h264, "backend.workers=0") as loader:
        state = loader.state_dict()
    with small_loader(h264, "backend.workers=0", *overrides, **ranks) as loader:
        with pytest.raises(HarnessError, match=f"another {named}"):
            loader.load_state_dict(state)


def test_a_copy_of_the_data_resumes(h264, tmp_path):
    with small_loader(h264, "backend.workers=0") as loader:
        batches = iter(loader)
        next(batches)
        state, rest = loader.state_dict(), ids_of(batches)
    with small_loader(shutil.copytree(h264, tmp_path / "copy"), "backend.workers=0") as loader:
        loader.load_state_dict(state)
        assert ids_of(loader) == rest


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 3}, "Upgrade"), ({"position": -1}, "damaged"), ({"epoch": None}, "not a loader")],
)
def test_a_bad_state_is_refused(change, message):
    state = {"version": 1, "fingerprint": {}, "epoch": 0, "position": 0, "bookmark": None}
    with pytest.raises(HarnessError, match=message):
        from_state(state | change, "", list)
