"""Building the sampler that the settings name, for this catalog."""

from harness.contracts.errors import InputError, UnsupportedError
from harness.contracts.plan import Catalog, Sampler, Share
from harness.samplers.config import SamplerConfig
from harness.samplers.packing import Packed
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
        raise InputError(
            f"drop_last=true leaves no batch: {catalog.size:,} samples don't fill one of "
            f"{share.batch_size} on each of {share.world_size} ranks. Lower batch_size, or pass "
            "drop_last=false."
        )
    return sampler
