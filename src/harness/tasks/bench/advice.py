"""What to change in a loader, once it is known which of its stages is the slowest."""

from typing import NamedTuple

from harness.results.result import Result
from harness.results.settings import flatten
from harness.tasks.bench.time_breakdown import IDLE_SHARE, TimeBreakdown

QUIET_MACHINE = "Other programs took the cores: measure again without them."


class LoaderOptions(NamedTuple):
    """What this loader's user is able to change, which the advice must keep to."""

    workers_key: str  # the name under which the user sets the number of workers
    has_gpu: bool
    may_try_dali_gpu: bool
    layout: str | None  # `data.layout`, if the workload has that key
    takes_turns_with_step: bool  # if it has no workers; the built-in loader has a thread instead


def loader_options(result: Result, runs_user_code: bool) -> LoaderOptions:
    has_gpu = result.details.device == "cuda"
    is_dali_gpu = flatten(result.config).get("backend") == "dali_gpu"
    layout = result.details.layout.name if result.details.layout else None
    return LoaderOptions(
        layout=layout,
        workers_key="num_workers" if result.details.as_is else "backend.workers",
        has_gpu=has_gpu,
        may_try_dali_gpu=has_gpu
        and not is_dali_gpu
        and not runs_user_code
        and layout in (None, "source"),
        takes_turns_with_step=bool(result.details.as_is and result.metrics.utilization),
    )


def rank_stage_advice(stage: str, loader: LoaderOptions) -> str:
    if stage == "transfer":
        pinned = ", pinned memory" if loader.has_gpu else ""
        return f"Send fewer, smaller tensors: uint8 pixels, larger batches{pinned}."
    if stage == "transform":
        return "The wrapper around the DataLoader does this work alone. Move it into the workers."
    return "Make batches smaller in bytes: one thread builds them, so workers won't help."


def worker_stage_advice(
    stage: str, times: TimeBreakdown, loader: LoaderOptions
) -> tuple[str, bool]:
    """Return the advice, and whether it is to raise the number of workers."""
    less_work = {
        "read": "read fewer bytes",
        "decode": "store the data smaller",
        "transform": "precompute the transform",
        "collate": "make the collate function work on whole arrays",
    }[stage]
    if stage == "decode" and loader.layout not in (None, "raw"):
        less_work = (
            f"decode only once, with data.layout={'raw' if loader.layout == 'jpeg' else 'jpeg'}"
        )
    if stage == "decode" and loader.may_try_dali_gpu:
        less_work += ", or decode on the GPU with backend=dali_gpu"
    if stage == "transform" and loader.has_gpu:
        less_work += ", or move it to the GPU"

    if times.shares_gil:
        return (
            f"The loader slows the step from inside its process: raise {loader.workers_key}.",
            True,
        )
    if loader.takes_turns_with_step and not times.workers:
        return f"Raise {loader.workers_key}: with 0, loading and the step take turns.", True
    waits_for_storage = stage == "read" and times.blocked_ms > times.worker_ms["read"] / 2
    if times.cores_lost and not waits_for_storage:
        return QUIET_MACHINE, False
    if times.is_saturated:
        return f"Add cores, or {less_work}.", False
    if times.workers and times.workers_busy_below(IDLE_SHARE):
        return f"The workers often idle, so more won't help: raise prefetch, or {less_work}.", False
    if stage == "read":
        advice = f"Raise {loader.workers_key}, past the cores if need be, or use faster storage."
        return advice, True
    if times.workers < times.cores:
        return f"Cores are idle: raise {loader.workers_key} to {times.cores}.", True
    return f"Cores are left unused, so more won't help: {less_work}.", False
