"""What the harness does about a machine's GPUs. Stand-ins play NVML and torch.cuda."""

import mmap
import multiprocessing
import os
import re
import subprocess
import sys
import threading
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from harness import HarnessError, open_loader
from harness.config.compose import compose
from harness.evidence.timing import LoaderSettings
from harness.loading import background
from harness.loading.assembly import choose_device
from harness.system import gpus
from harness.system.placement import Placement
from harness.tasks.bench.rank import DecoderSampler
from harness.trials import rank_group
from harness.trials.protocol import Heartbeat, RankContext
from harness.verdicts.speed import conclude
from tests.support.command import free_port
from tests.support.ranks import custom
from tests.verdicts.fixed_figures import fixed_trial
from tools import gpu_check

GPU = torch.device("cuda", 0)


@pytest.fixture
def old_driver(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpus, "_handles", lambda: ["a handle"])
    monkeypatch.setattr(gpus.pynvml, "nvmlDeviceGetName", lambda handle: "A100")
    monkeypatch.setattr(gpus.pynvml, "nvmlSystemGetCudaDriverVersion", lambda: 12020)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_too_old_a_driver_is_named(old_driver, h264, monkeypatch):
    def warnings(*overrides):
        with open_loader(f"data.path={h264}", "backend.workers=0", *overrides) as loader:
            return " ".join(loader.warnings)

    cause = "built for CUDA 13.0, and the driver supports only CUDA 12.2"
    assert cause in warnings()
    assert not warnings("device=cpu")
    with pytest.raises(HarnessError, match=cause):
        warnings("device=cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not warnings()


@pytest.mark.parametrize(
    ("percent", "pipelines", "advice"),
    [
        (95, 7, "more cores won't help"),
        (40, 3, "Raise backend.workers above 3"),
        (14, None, "sampler=chunked"),
        (None, 3, "nvidia-smi"),
    ],
)
def test_gpu_decoding_is_judged_by_the_decoders(percent, pipelines, advice):
    trial = fixed_trial(ms={"decode": 10}, cores_used=2)
    if percent:
        trial.amounts |= {"nvdec_percent": 5 * percent, "nvdec_readings": 5}
    loader = LoaderSettings(workers=2, device="cuda", uses_nvdec=True, dali_pipelines=pipelines)
    diagnosis = conclude([trial], loader).diagnosis
    assert advice in diagnosis.advice
    assert diagnosis.more_workers == (percent == 40)


def test_this_ranks_decoders_are_sampled(monkeypatch):
    asked = threading.Semaphore(0)

    def utilization(handle):
        asked.release()
        return [{"a": 10, "b": 70}[handle], 167_000]

    monkeypatch.setattr(gpus, "_handles", lambda: ["a", "b"])
    monkeypatch.setattr(gpus.pynvml, "nvmlDeviceGetUUID", lambda handle: f"GPU-{handle}")
    monkeypatch.setattr(gpus.pynvml, "nvmlDeviceGetDecoderUtilization", utilization)
    with DecoderSampler("b") as sampler:
        assert asked.acquire(timeout=60) and asked.acquire(timeout=60)
    counters = sampler.counters(600)
    assert counters["nvdec_percent"] == 70 * counters["nvdec_readings"]
    assert sampler.counters(-1) == {}


def test_cuda_starts_after_a_users_loader_is_open(tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(rank_group, "choose_device", lambda *_: GPU)
    monkeypatch.setattr(rank_group, "start_cuda", started.append)
    context = RankContext(Placement(0, 1, 0, 1, 2), Heartbeat(tmp_path))
    rank_group.join_ranks(context, compose(list(custom("distributed")))).leave()
    assert (started, os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]) == ([], "1")
    rank_group.join_ranks(context, compose([])).leave()
    assert started == [GPU]


def on_the_same_gpu(rank, port, folder, device):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    rank_group.choose_device = lambda *_: GPU
    rank_group.start_cuda = lambda device: None
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(uuid="the only one")
    folder.mkdir()
    context = RankContext(Placement(rank, 2, rank, 2, 1), Heartbeat(folder))
    try:
        group = rank_group.join_ranks(context, compose([f"device={device}"]))
    except HarnessError as error:
        return str(error)
    voted = group.meet(rank == 1)
    group.leave()
    return f"{group.transport} {voted} {group.warnings}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "outcome"),
    [("auto", "gloo True ['Several ranks share a GPU"), ("cuda", "would share one GPU")],
)
def test_two_ranks_on_one_gpu(tmp_path, device, outcome):
    port = free_port()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.ranks"])
    with context.Pool(2) as pool:
        ranks = [(rank, port, tmp_path / str(rank), device) for rank in range(2)]
        assert outcome in pool.starmap_async(on_the_same_gpu, ranks, 1).get(120)[0]


@pytest.mark.gpu
def test_every_epoch_uses_the_same_stream():
    def streams():
        yield SimpleNamespace(batch=[], stream=torch.cuda.current_stream())

    first, second = (background.BackgroundThread(streams(), GPU, bool).take() for _ in range(2))
    assert first.stream == second.stream != torch.cuda.current_stream()


@pytest.mark.slow
def test_gpu_check_without_a_gpu():
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = sys.executable, "-m", gpu_check.__name__
    ended = subprocess.run(
        command, cwd=gpu_check.ROOT, env=env, capture_output=True, text=True, timeout=120
    )
    assert ended.returncode == 2
    assert "There is no GPU to check." in ended.stderr


@pytest.mark.slow
@pytest.mark.dali
def test_gpu_check_compares_frames(vp9):
    overrides = f"data.path={vp9}", "data.size=32", "backend.workers=1"
    passed, remarks = gpu_check.compare_frames("dali_cpu", *overrides)
    assert passed and "differs by 0.00" not in remarks, remarks


def test_gpu_check_runs_what_it_can_without_dali(monkeypatch, capsys):
    def crash(*_):
        raise OSError("no room")

    monkeypatch.setattr(gpu_check, "dali_version", lambda: None)
    monkeypatch.setattr(gpu_check, "choose_device", lambda *_: GPU)
    monkeypatch.setattr(gpu_check, "run_gpu_tests", crash)
    for name in ("compare_frames", "benchmark", "watch_loop"):
        monkeypatch.setattr(gpu_check, name, lambda what: (what != "dali_gpu", "ran"))
    assert gpu_check.main() == 1
    report = capsys.readouterr().out
    assert re.findall("FAIL.*", report) == ["FAIL  the gpu tests: OSError: no room"]
    assert "ok    time lost in gpu_hides_part" in report
    assert "skip  dali_gpu: left out, because DALI is not installed" in report


@pytest.mark.slow
def test_gpu_check_prints_watchs_figure_beside_the_truth():
    _, remarks = gpu_check.watch_loop(gpu_check.CASES["gpu_no_sync_starved"])
    assert re.fullmatch(r"watch says [\d.]+%, and the truth is \S+% \(50% by design\)", remarks)


@pytest.mark.parametrize("refusing", ["HandleByIndex", "Name UUID ComputeRunningProcesses"])
def test_a_gpu_that_nvml_refuses_hides_no_other(monkeypatch, refusing):
    answers = {
        "HandleByIndex": lambda gpu: gpu,
        "Name": lambda gpu: "A100",
        "UUID": lambda gpu: f"GPU-{gpu}",
        "DecoderUtilization": lambda gpu: [40, 0],
        "ComputeRunningProcesses": lambda gpu: [SimpleNamespace(pid=7, usedGpuMemory=5)],
    }
    for name in answers:

        def ask(gpu, name=name):
            if gpu == 0 and name in refusing.split():
                raise gpus.pynvml.NVMLError(gpus.pynvml.NVML_ERROR_NO_PERMISSION)
            return answers[name](gpu)

        monkeypatch.setattr(gpus.pynvml, f"nvmlDeviceGet{name}", ask)
    monkeypatch.setattr(gpus.pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(gpus.pynvml, "nvmlDeviceGetCount", lambda: 2)
    monkeypatch.setattr(gpus, "_handles", gpus._handles.__wrapped__)
    found = gpus.gpu_names(), gpus.decoder_percent("1"), gpus.gpu_memory_bytes([7])
    assert found == (["A100"], 40, 5)


@pytest.mark.parametrize(
    ("current", "contexts", "index"),
    [(0, [0], 0), (5, [5], 5), (0, [], 3), (0, [3], 3), (0, [0, 3], 3)],
)
def test_the_programs_choice_of_gpu_stands(monkeypatch, current, contexts, index):
    answers = {"is_available": True, "is_initialized": True, "device_count": 8}
    for name, answer in (answers | {"current_device": current}).items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", contexts.__contains__, raising=False)
    assert choose_device(compose([]), Placement(11, 16, 3, 8, 4)).index == index


def remedy_for(text):
    try:
        gpus.raise_if_gpu_fault(RuntimeError(f"Error in operator 'decoders.image':\n{text}"))
    except HarnessError as error:
        return str(error).partition(" The error was")[0]
    return ""


@pytest.fixture(scope="module")
def dali_texts():
    """Return a function that lists the strings that start with a prefix in DALI's libraries."""
    folder = Path(find_spec("nvidia.dali").origin).parent

    def starting_with(prefix, library):
        with (
            (folder / f"lib{library}.so").open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            found = re.findall(re.escape(prefix.encode()) + rb"[ -~]*", data)
        return {text.decode().replace("%zu", "64").replace("%d", "0") for text in found}

    return starting_with


@pytest.mark.dali
@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "prefix", "remedy"),
    [
        ("dali_operators", "dlopen lib", "nstall"),
        ("dali_operators", "Failed to load libnvcuvid", "NVIDIA_DRIVER_CAPABILITIES"),
        ("dali_operators", "DALI requires nvImageCodec", "missing or too old"),
        ("dali", "dlopen lib", "nstall"),
        ("dali_core", "CUDA driver API error", "GPU or its driver failed"),
        ("dali", "CUDA runtime API error", "GPU or its driver failed"),
        ("dali", "CUDA allocation failed", "out of memory"),
        ("dali_core", "Can't allocate %zu bytes on device", "out of memory"),
    ],
)
def test_the_installed_dalis_texts_for_faults_are_known(dali_texts, library, prefix, remedy):
    texts = dali_texts(prefix, library)
    assert texts, "DALI has changed this text."
    assert [text for text in texts if remedy not in remedy_for(text)] == []


@pytest.mark.parametrize("text", ["nvImageCodec failure: '#4'", "Failed to decode sample #0"])
def test_what_a_bad_image_can_cause_is_no_fault_of_the_gpu(text):
    assert not remedy_for(text)
