"""Seeded randomness that never changes.

NumPy's generators may change between releases, and a stored checkpoint must still mean the same
order, so order comes from a hash (SplitMix64's).
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

from harness.contracts.plan import Ids


def uniform(counters: Ids, *seed: object) -> NDArray[np.float64]:
    """A number in [0, 1) for each counter: always the same for that counter and seed."""
    salt = int.from_bytes(hashlib.sha256(repr(seed).encode()).digest()[:8], "little")
    mixed = counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(salt)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return (mixed >> np.uint64(11)) * 2.0**-53


def order_of(fractions: NDArray[np.float64]) -> Ids:
    """The order that sorts numbers in [0, 1), ties by position.

    Sorting each number with its position packed in is several times faster than a stable argsort.
    """
    bits = len(fractions).bit_length()
    packed = (fractions * 2.0 ** (62 - bits)).astype(np.int64) << bits
    packed |= np.arange(len(fractions))
    packed.sort()
    return packed & ((1 << bits) - 1)
