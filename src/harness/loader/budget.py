"""Fitting what a loader holds in flight into `backend.memory_mb`."""

from harness.backends.config import BackendConfig
from harness.contracts.errors import InputError
from harness.contracts.plan import Footprint
from harness.contracts.workload import Notes, Workload
from harness.loader.background import READY_BATCHES


def fit_prefetch(
    config: BackendConfig, workload: Workload, footprint: Footprint, readers: int
) -> tuple[int, Notes]:
    """The deepest prefetch, up to the one asked for, that fits."""
    sample_bytes = footprint.sample_bytes
    window = (footprint.window + footprint.batch) * sample_bytes
    batches = READY_BATCHES * footprint.batch * sample_bytes * workload.growth
    per_prefetch = readers * footprint.run * sample_bytes
    prefetch = min(config.prefetch, (config.memory_mb * 10**6 - window - batches) // per_prefetch)
    if prefetch < 1:
        raise InputError(
            f"backend.memory_mb={config.memory_mb} is too little: the shuffle window takes "
            f"{window / 1e6:,.0f} MB, ready batches {batches / 1e6:,.0f} MB and runs being read "
            f"{per_prefetch / 1e6:,.0f} MB. Raise it to "
            f"{(window + batches + per_prefetch) // 10**6 + 1}, or lower sampler.interleave, "
            "batch_size or backend.workers."
        )
    notes = Notes({"prefetch": prefetch})
    if prefetch < config.prefetch:
        notes.warnings.append(
            f"backend.prefetch={config.prefetch} was lowered to {prefetch} to stay within "
            f"backend.memory_mb={config.memory_mb}."
        )
    return prefetch, notes
