"""Building DALI pipelines, and taking their outputs into torch."""

import re
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from nvidia.dali import Pipeline

from harness.loading.workload import READER, DaliGraph
from harness.system import usage


class MiscountError(RuntimeError):
    """DALI's reader passed over something. A RuntimeError, like DALI's own errors."""


def define_pipeline(define: Callable[[], tuple[Any, ...]], **options: Any) -> Any:
    # With no device id a CPU graph needs no driver, and a GPU graph takes the current device.
    pipeline = Pipeline(**{"device_id": None, "exec_dynamic": True} | options)
    with pipeline:
        pipeline.set_outputs(*define())
    return pipeline


def build_reader(graph: DaliGraph, gpu: int | None, **options: Any) -> Any:
    pipeline = define_pipeline(graph.define, device_id=gpu, **options)
    pipeline.build()
    if (found := pipeline.reader_meta(READER)["epoch_size"]) != graph.samples:
        raise MiscountError(f"its reader finds {found:,} samples where there are {graph.samples:,}")
    return pipeline


def scratch_folder() -> "tempfile.TemporaryDirectory[str]":
    """DALI splits the lines of its lists at spaces, so this has none in its path."""
    parent = "/tmp" if " " in tempfile.gettempdir() else None
    return tempfile.TemporaryDirectory(prefix="harness-dali-", dir=parent)


def next_tensors(pipeline: Any, device: torch.device, ragged: bool = False) -> list[Any]:
    """A tensor for each output; a list of them for the first, if its samples differ in shape."""

    def copied(output: Any) -> torch.Tensor:
        return torch.from_dlpack(output).to(device, copy=True)

    first, *others = pipeline.run()
    with usage.stage("main_transfer"):
        tensors = [list(map(copied, first)) if ragged else copied(first.as_tensor())]
        tensors += [copied(output.as_tensor()) for output in others]
        wait_for_copies(device)
    return tensors


def wait_for_copies(device: torch.device) -> None:
    """Before letting go of DALI's outputs: it reuses its buffers, unaware of torch's streams."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def cause_of(error: Exception) -> str:
    """DALI's message without its stack traces."""
    message = str(error).rpartition("encountered:")[2]
    message = re.split(r"Stacktrace|C\+\+ context|Current pipeline", message)[0]
    return " ".join(message.split())[:300]
