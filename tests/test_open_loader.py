import gc
import shutil
import sys
from itertools import islice

import hydra
import psutil
import pytest
import torch

from harness import HarnessError, open_loader
from harness.loading.backends import workers
from tests.support.command import wait_for
from tests.support.images import encoded, picture, write_files
from tests.support.loading import CPU_BACKENDS, ids_of, real_ids, small_loader


def live_children():
    return {child for child in psutil.Process().children() if child.status() != "zombie"}


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_epochs_restarts_and_closing(h264, backend, capfd):
    others, random_state = live_children(), torch.get_rng_state()
    with small_loader(h264, f"backend={backend}") as loader:
        first, second = ids_of(loader), ids_of(loader)
        assert first != second
        loader.set_epoch(0)
        abandoned = iter(loader)
        next(abandoned)
        loader.set_epoch(0)
        assert ids_of(loader) == first
        with pytest.raises(HarnessError, match="iteration is over"):
            next(abandoned)
        assert ids_of(islice(loader, 2)) == second[:2]
    assert live_children() <= others
    with pytest.raises(HarnessError, match="closed"):
        iter(loader)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_a_forgotten_loader_lets_its_workers_go(h264, backend):
    others = live_children()
    next(iter(small_loader(h264, f"backend={backend}")))
    assert wait_for(lambda: gc.collect() >= 0 and live_children() <= others, timeout=30)


@pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors")
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_kept_batches_hold_no_descriptors(h264, backend):
    with small_loader(h264, f"backend={backend}", "batch_size=1") as loader:
        list(loader)
        before = psutil.Process().num_fds()
        kept = [*loader, *loader]
        assert psutil.Process().num_fds() - before < len(kept) / 10


def test_it_works_inside_a_program_that_uses_hydra(h264, tmp_path):
    (tmp_path / "config.yaml").write_text("data: theirs")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        with small_loader(h264, "backend.workers=0") as loader:
            assert len(loader) == 8
        assert hydra.compose("config") == {"data": "theirs"}


@pytest.mark.parametrize(
    ("env", "steps"),
    [
        ({"RANK": "1", "WORLD_SIZE": "2"}, 4),
        ({"SLURM_PROCID": "1", "SLURM_LOCALID": "0", "SLURM_STEP_NUM_TASKS": "2"}, 4),
        ({"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "2"}, 8),
    ],
    ids=["torchrun", "srun", "a batch script"],
)
def test_ranks_default_to_the_launchers(h264, monkeypatch, env, steps):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with small_loader(h264, "backend.workers=0", "sampler=sequential") as loader:
        assert len(loader) == steps
        assert real_ids(loader)[-1] == 61


def test_a_group_or_a_mesh_gives_the_ranks(h264, monkeypatch):
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh

    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1, 1), mesh_dim_names=("dp", "tp"))
        for group in (dist.group.WORLD, mesh["dp"]):
            with small_loader(h264, "backend.workers=0", group=group) as loader:
                assert len(loader) == 8
        with pytest.raises(HarnessError, match="data-parallel"):
            small_loader(h264, group=mesh)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.sise=3"], "data.sise is not a setting. Did you mean data.size?"),
        (["dta.size=3"], "dta.size is not a setting. Did you mean data?"),
        (["batch_size=many"], "batch_size: Value 'many'"),
        (["batch_size=0"], "batch_size=0 is out of range"),
        (["measure.seconds=nan"], "measure.seconds=nan is out of range"),
        (["data.dtype=int4"], "use one of uint8, float32"),
        (["backend=dali"], "use one of dali_cpu, dali_gpu, torch_loader"),
        (["seed=1,2"], "--multirun"),
        (["seed 1"], "Can't parse seed 1"),
        (["sampler=native"], "torch_loader has none"),
        (["batch_size=64", "drop_last=true"], "leaves no batch"),
        (["data.sequence_length=96"], "the longest has 95"),
        (["data.size=224", "backend.memory_mb=10"], "Raise it to"),
        pytest.param(["sampler=native", "backend=dali_cpu"], "are h264", marks=pytest.mark.dali),
    ],
    ids=str,
)
def test_mistakes_are_explained(h264, overrides, message):
    with pytest.raises(HarnessError) as caught:
        small_loader(h264, *overrides)
    assert message in str(caught.value)
    assert caught.value.exit_code == 2


def test_the_cache_is_never_put_in_the_data_folder(h264):
    with pytest.raises(HarnessError, match="never written to"):
        small_loader(h264, f"cache_dir={h264}/cache")


def test_prefetch_is_lowered_to_fit_and_says_so(h264):
    with pytest.warns(UserWarning, match="backend.memory_mb=4") as warned:
        with small_loader(h264, "backend.prefetch=64", "backend.memory_mb=4") as loader:
            list(loader)
    assert len([each for each in warned if "memory_mb" in str(each.message)]) == 1
    assert 1 <= loader.notes.details["prefetch"] < 64
    assert "backend.memory_mb=4" in loader.warnings[0]


@pytest.mark.skipif(sys.platform != "linux", reason="/dev/shm")
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_too_little_shared_memory_is_predicted(h264, backend, monkeypatch):
    tiny = shutil.disk_usage(workers.SHARED_MEMORY)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: tiny)
    with pytest.raises(HarnessError, match=r"/dev/shm.*--shm-size"):
        small_loader(h264, f"backend={backend}")


def test_an_added_key_may_serve_other_keys(h264):
    with small_loader(h264, "+few=3", "batch_size=${few}", "backend.workers=0") as loader:
        assert len(next(iter(loader))["video"]) == 3


def test_generated_samples_are_read_when_asked_for():
    with open_loader("data=motion", "data.generated=true", "backend.workers=0") as loader:
        assert len(next(iter(loader))["motion"]) == 32


def test_a_split_that_lacks_a_class_may_not_shift_the_labels(tmp_path):
    def labels(split, *overrides):
        options = "data=image_folder", "backend.workers=0", *overrides
        with small_loader(tmp_path / split, *options) as loader:
            return sorted(next(iter(loader))["label"].tolist())

    splits = {"train": ["cat", "dog", "fox"], "val": ["cat", "fox"], "other": ["fox", "owl"]}
    splits["test"] = ["cat", "fox", "yak"]
    names = [f"{split}/{name}/0.png" for split, classes in splits.items() for name in classes]
    write_files(tmp_path, dict.fromkeys(names, encoded(picture(1))))
    assert labels("train") == [0, 1, 2]
    for split in ("val", "test"):
        with pytest.raises(HarnessError, match=r"'fox' has the label 1 here, and 2 .*data.classes"):
            labels(split)
    assert labels("val", "data.classes=[cat,dog,fox]") == [0, 2]
    assert labels("other") == [0, 1]


def test_ranks_that_start_after_the_loader_are_refused(h264, monkeypatch):
    import torch.distributed as dist

    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with small_loader(h264, "backend.workers=0") as loader:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            with pytest.raises(HarnessError, match="after init_process_group"):
                iter(loader)
        finally:
            dist.destroy_process_group()
