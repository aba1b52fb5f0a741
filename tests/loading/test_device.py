"""Batches reach the device whole. `make gpu-check` runs the same tests on a real GPU."""

from collections import UserDict
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

from harness import open_loader
from harness.config.compose import compose
from harness.loading import background
from harness.loading.batch_tree import leaves, leaves_of_type
from harness.loading.batchers.base import to_device
from harness.tasks.bench.meter import TimedTrial
from harness.tasks.bench.rank import bench_rank
from tests.support import workloads
from tests.support.gpu_queue import GpuQueue
from tests.support.meta_device import META, deliver_to, pretend_to_pin
from tests.support.ranks import _on_ranks, custom
from tests.support.videos import write_video

GPU = torch.device("cuda", 0)


@pytest.fixture(params=["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Give the device's type and, for `meta`, what the pin threads did."""
    if request.param == "cuda":
        return SimpleNamespace(type="cuda", pinning=None)
    deliver_to(META, monkeypatch)
    return SimpleNamespace(type="meta", pinning=pretend_to_pin(monkeypatch))


def settings_of(write, folder):
    name, *options = write(folder / "data")
    return f"data.path={folder / 'data' / name}", "batch_size=4", *options


def epoch(*settings, **options):
    with open_loader(*settings, **options) as loader:
        return list(loader)


def tensors(batch):
    return {path: leaf for path, leaf in leaves(batch) if isinstance(leaf, torch.Tensor)}


def assert_same_on_device(found, expected, device):
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(map(tensors, found), map(tensors, expected), strict=True):
        assert ours.keys() == theirs.keys()
        for path, tensor in ours.items():
            place = "cpu" if path == ("sample_id",) else device.type
            wanted = place, theirs[path].shape, theirs[path].dtype
            assert (tensor.device.type, tensor.shape, tensor.dtype) == wanted, path
            if not tensor.is_meta:
                torch.testing.assert_close(tensor.cpu(), theirs[path], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("workers", "padding"), [(1, "short"), (0, "repeat"), (0, "mask")])
@pytest.mark.parametrize("write", workloads.WORKLOADS)
def test_every_workloads_fields_reach_the_device(tmp_path, device, write, workers, padding):
    settings = *settings_of(write, tmp_path), f"padding={padding}"
    ranks = {"rank": 2, "world_size": 3}  # the last rank gets the padding
    found = epoch(*settings, f"backend.workers={workers}", **ranks)
    if device.pinning:
        assert device.pinning.gpus == [0] * workers
    expected = epoch(*settings, "backend.workers=0", "device=cpu", **ranks)
    assert_same_on_device(found, expected, device)


def labelled_vp9(folder):
    """Write videos that DALI's own reader takes on a CPU."""
    for tag, name in enumerate(("a/1.mp4", "b/2.mp4")):
        write_video(folder / name, 40, tag=tag, codec="libvpx-vp9", rotation=90 * tag)
    return "", "data.size=32", "data.labels=folders"


@pytest.mark.dali
@pytest.mark.slow
@pytest.mark.parametrize("write", [*workloads.WORKLOADS, labelled_vp9])
def test_dali_cpus_fields_reach_the_device(tmp_path, device, write):
    settings = *settings_of(write, tmp_path), "backend=dali_cpu", "backend.workers=1"
    with open_loader(*settings) as loader:
        records = list(loader.records())
    assert not any(record.counters.get("reread_after_dali") for record in records)
    found = [record.batch for record in records]
    assert_same_on_device(found, epoch(*settings, "device=cpu"), device)


@dataclass
class Fields:
    x: torch.Tensor
    more: UserDict


class Graphs:
    """As in graph libraries, it can be indexed, and its `to` works in place."""

    def __init__(self, nodes):
        self.nodes = nodes

    def __getitem__(self, name):
        return getattr(self, name)

    def to(self, device):
        self.nodes = self.nodes.to(device)
        return self


def collate(samples):
    x = torch.stack(samples)
    return {"x": x, "inner": [Fields(x + 1, UserDict(y=x + 2))], "graphs": Graphs(x + 3)}


def users_loader():
    return DataLoader(
        list(torch.rand(64, 3)), 2, num_workers=1, collate_fn=collate, pin_memory=True
    )


def test_a_users_containers_reach_the_device(device):
    settings, dataset = ("batch_size=2", f"data.collate={__name__}:collate"), list(torch.rand(5, 3))
    found = epoch(*settings, "backend.workers=1", dataset=dataset)
    if device.pinning:
        assert ["_pin_memory_loop" in name for name in device.pinning.threads] == [True]
    expected = epoch(*settings, "backend.workers=0", "device=cpu", dataset=dataset)
    assert len(tensors(found[0])) == 5
    assert_same_on_device(found, expected, device)


def test_containers_that_move_themselves():
    packed, graphs, model = pack_sequence([torch.ones(2)]), Graphs(torch.ones(2)), torch.nn.PReLU()
    moved = to_device([packed, graphs, model], META)
    assert moved[0].data.is_meta and moved[0].batch_sizes.is_cpu
    assert moved[1].nodes.is_meta and graphs.nodes.is_cpu
    assert moved[2] is model and model.weight.is_cpu


def test_an_attrs_class_with_slots_reaches_the_device():
    attrs = pytest.importorskip("attrs")
    batch = attrs.make_class("Batch", ["x"], slots=True, frozen=True)(torch.ones(2))
    assert to_device(batch, META).x.is_meta


def test_the_pin_thread_starts_on_the_loaders_gpu(tmp_path, monkeypatch):
    pinning = pretend_to_pin(monkeypatch)

    @contextmanager
    def making_current(device):
        pinning.current_gpu = device.index
        yield
        pinning.current_gpu = 0

    monkeypatch.setattr(torch.cuda, "device", making_current)
    deliver_to(torch.device("cuda", 3), monkeypatch)
    open_loader(*settings_of(workloads.pictures, tmp_path), "backend.workers=1").close()
    assert pinning.gpus == [3]


def test_a_batch_is_handed_over_once_its_copies_have_ended(monkeypatch):
    copies, events = GpuQueue(lambda seconds: events.append("waited")), []

    class OnGpu(torch.Tensor):
        is_cuda = True

        def record_stream(self, stream):
            events.append(f"kept for {stream}")

    monkeypatch.setattr(torch.cuda, "set_device", events.append)
    monkeypatch.setattr(torch.cuda, "stream", contextmanager(lambda stream: (yield)))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: "the step")
    monkeypatch.setattr(background, "_loading_stream", lambda device: copies)
    batch = Fields(torch.ones(1).as_subclass(OnGpu), UserDict(ids=torch.ones(1)))
    records = (SimpleNamespace(batch=batch) for _ in range(1))
    thread = background.BackgroundThread(records, GPU, bool)
    assert (thread.take().batch is batch, thread.take()) == (True, None)
    assert events == [GPU, "waited", "kept for the step"]


_queue = GpuQueue()
_left_on_host = []


def step(batch):
    _left_on_host.append(sum(tensor.is_cpu for tensor in leaves_of_type(torch.Tensor, batch)))
    _queue.launch(1)


def _bench_on_stand_ins(context, trial):
    monkeypatch = pytest.MonkeyPatch()  # the rank's process ends with the trial
    deliver_to(META, monkeypatch)
    pretend_to_pin(monkeypatch)
    for name, stand_in in _queue.stand_ins().items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    bench_rank(context, trial)
    return _left_on_host, _queue.synchronisations, _queue.device_synchronisations


@pytest.mark.slow
@pytest.mark.parametrize("write", [*workloads.WORKLOADS, None])
def test_a_benchmark_waits_only_for_the_steps_stream(tmp_path, write):
    data = custom(f"{__name__}:users_loader")
    if write:
        data = *settings_of(write, tmp_path), "backend.workers=1"
    config = compose([*data, f"measure.step={__name__}:step", "measure.epochs=1"])
    trial = TimedTrial(config, config.measure, times_stages=False)
    left_on_host, waits, device_waits = _on_ranks(_bench_on_stand_ins, (trial,), 1)
    assert set(left_on_host) == {1 if write else 0}  # `sample_id`
    assert (waits, device_waits) == (len(left_on_host), 0)
