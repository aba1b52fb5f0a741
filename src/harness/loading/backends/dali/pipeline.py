"""Builds DALI pipelines, and copies their outputs into torch tensors."""

import re
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
from nvidia.dali import Pipeline

from harness.loading.workload import READER, DaliGraph
from harness.system import usage
from harness.system.gpu_faults import raise_if_gpu_fault


class MiscountError(RuntimeError):
    """DALI's reader found another number of samples than the workload has.

    It is a RuntimeError, like DALI's own errors, so that the same code handles both.
    """


def define_pipeline(define: Callable[[], tuple[Any, ...]], **options: Any) -> Any:
    """Return a pipeline, not yet built, whose outputs are what `define` returns."""
    # With no device id a CPU graph needs no driver, and a GPU graph takes the current device.
    pipeline = Pipeline(**{"device_id": None, "exec_dynamic": True} | options)
    with pipeline:
        pipeline.set_outputs(*define())
    return pipeline


def build_reader(graph: DaliGraph, gpu: int | None, **options: Any) -> Any:
    """Build a graph's pipeline, and check that its reader has passed over no samples."""
    pipeline = define_pipeline(graph.define, device_id=gpu, **options)
    pipeline.build()
    check_count(pipeline, graph)
    return pipeline


def check_count(pipeline: Any, graph: DaliGraph) -> None:
    """Raise if a pipeline's reader has passed over some of its graph's samples."""
    count = pipeline.reader_meta(READER)["epoch_size"]
    if count != graph.samples:
        raise MiscountError(f"its reader finds {count:,} samples where there are {graph.samples:,}")


def scratch_folder() -> "tempfile.TemporaryDirectory[str]":
    """Return a temporary folder with no space in its path: DALI splits its lists at spaces."""
    parent = "/tmp" if " " in tempfile.gettempdir() else None
    return tempfile.TemporaryDirectory(prefix="harness-dali-", dir=parent)


def tensors_of(outputs: Sequence[Any], device: torch.device, ragged: bool) -> list[Any]:
    """Return a copy of each of a pipeline's outputs, as a tensor on the device.

    With `ragged`, the first output's samples differ in shape, and it is a list of tensors.
    """

    def copied(output: Any) -> torch.Tensor:
        return torch.from_dlpack(output).to(device, copy=True)

    first, *others = outputs
    with usage.stage("main_transfer"):
        tensors = [list(map(copied, first)) if ragged else copied(first.as_tensor())]
        tensors += [copied(output.as_tensor()) for output in others]
        wait_for_copies(device)
    return tensors


def wait_for_copies(device: torch.device) -> None:
    """Wait until torch has finished copying DALI's outputs.

    Call it before letting go of them: DALI reuses its buffers, unaware of torch's streams.
    """
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def cause_of(error: Exception) -> str:
    """Return DALI's message without its stack traces, or raise if the GPU is to blame."""
    raise_if_gpu_fault(error)
    message = str(error).rpartition("encountered:")[2]
    message = re.split(r"Stacktrace|C\+\+ context|Current pipeline", message)[0]
    return " ".join(message.split())[:300]
