"""Builds the sampler that the settings name, as far as the catalog allows it."""

from harness.loading.plan import Catalog, Sampler, Sharding, Stream
from harness.loading.samplers.config import ChunkedConfig, SamplerConfig
from harness.loading.samplers.listed import Sequential
from harness.loading.samplers.packing import Packed
from harness.loading.samplers.pieces import PiecePlan
from harness.system.errors import InputError, UnsupportedError


def build_sampler(config: SamplerConfig, catalog: Catalog, sharding: Sharding) -> Sampler:
    """Return the sampler for a catalog of samples. An epoch without a batch is refused."""
    sampler: Sampler
    if catalog.ordered:
        # `chunked` is the default, so it says nothing of what the user wants.
        if config.name not in ("chunked", "sequential") or sharding.drop_last:
            raise UnsupportedError(
                "A test split is read in order and whole. Use sampler=sequential, drop_last=false."
            )
        sampler = Sequential(config, catalog, sharding)
    elif catalog.packing:
        sampler = Packed(lambda packs: config.build(packs, sharding), catalog, sharding)
    else:
        sampler = config.build(catalog, sharding)
    if not sampler.steps:
        raise _no_batch_error(catalog.size, sharding)
    return sampler


def plan_pieces(config: SamplerConfig, stream: Stream, sharding: Sharding) -> PiecePlan:
    """Return the plan for a stream, which only `sampler=chunked` shuffles."""
    if config.name == "custom":
        raise UnsupportedError("A stream has no indices for sampler=custom. Leave it out.")
    if isinstance(config, ChunkedConfig):
        plan = PiecePlan(stream, sharding, window=config.interleave, shuffle=True)
    else:
        plan = PiecePlan(stream, sharding, window=1, shuffle=False)
    if stream.max_samples is not None and not plan.steps:
        raise _no_batch_error(stream.max_samples, sharding)
    return plan


def _no_batch_error(samples: int, sharding: Sharding) -> InputError:
    return InputError(
        f"drop_last=true leaves no batch: {samples:,} samples don't fill one of "
        f"{sharding.batch_size} on each of {sharding.world_size} ranks. Lower batch_size, or pass "
        "drop_last=false."
    )
