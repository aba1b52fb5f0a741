"""Building the sampler that the settings name, for this catalog."""

from harness.contracts.errors import InputError, UnsupportedError
from harness.contracts.plan import Catalog, Sampler, Share, Stream
from harness.samplers.config import ChunkedConfig, SamplerConfig
from harness.samplers.packing import Packed
from harness.samplers.pieces import PiecePlan
from harness.samplers.sequential import Sequential


def build_sampler(config: SamplerConfig, catalog: Catalog, share: Share) -> Sampler:
    sampler: Sampler
    if catalog.ordered:
        # `chunked` is the default, so it says nothing of what the user wants.
        if config.name not in ("chunked", "sequential") or share.drop_last:
            raise UnsupportedError(
                "A test split is read in order and whole. Use sampler=sequential, drop_last=false."
            )
        sampler = Sequential(config, catalog, share)
    elif catalog.packing:
        sampler = Packed(lambda packs: config.build(packs, share), catalog, share)
    else:
        sampler = config.build(catalog, share)
    if not sampler.steps:
        raise _no_batch(catalog.size, share)
    return sampler


def plan_pieces(config: SamplerConfig, stream: Stream, share: Share) -> PiecePlan:
    shuffle = isinstance(config, ChunkedConfig)
    plan = PiecePlan(stream, share, getattr(config, "interleave", 1), shuffle)
    if stream.max_samples is not None and not plan.steps:
        raise _no_batch(stream.max_samples, share)
    return plan


def _no_batch(samples: int, share: Share) -> InputError:
    return InputError(
        f"drop_last=true leaves no batch: {samples:,} samples don't fill one of "
        f"{share.batch_size} on each of {share.world_size} ranks. Lower batch_size, or pass "
        "drop_last=false."
    )
