"""Seeded random numbers and permutations that stay the same from release to release.

NumPy's generators may change between releases, and a stored checkpoint must still mean the same
order. So all randomness comes from a hash, that of SplitMix64.

A seed is any number of values, such as `"steps", seed, epoch`, and its `repr` is what is hashed.
Rewording one of those labels, or passing a NumPy integer for a Python one, changes the order.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

from harness.loading.plan import Ids, Integers

_SLICE = 1 << 20  # how many items `shuffled` hashes at once


def uniform(counters: Ids, *seed: object) -> NDArray[np.float64]:
    """Return a number in [0, 1) for each counter, always the same for that counter and seed."""
    salt = int.from_bytes(hashlib.sha256(repr(seed).encode()).digest()[:8], "little")
    mixed = counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(salt)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return (mixed >> np.uint64(11)) * 2.0**-53


def order_of(fractions: NDArray[np.float64]) -> Ids:
    """Return the indices that sort numbers in [0, 1). Ties keep their order.

    Sorting each number with its position packed in is several times faster than a stable argsort.
    """
    bits = len(fractions).bit_length()
    packed = (fractions * 2.0 ** (62 - bits)).astype(np.int64) << bits
    packed |= np.arange(len(fractions))
    packed.sort()
    return packed & ((1 << bits) - 1)


def shuffled(count: int, *seed: object, by: Integers | None = None) -> Ids:
    """Return a random permutation of `range(count)`.

    With `by`, the permutation sorts those keys, and only their ties are in random order.
    It works in slices and in place, so tens of millions take little more than the result's memory.
    """
    # Each item becomes one integer to sort. From the top, its bits are: key, random, index.
    index_bits = count.bit_length()
    key_bits = int(by.max(initial=0)).bit_length() if by is not None else 0
    random_bits = min(63 - index_bits - key_bits, 52)
    packed = np.arange(count)
    for first in range(0, count, _SLICE):
        part = packed[first : first + _SLICE]
        keys = (uniform(part, *seed) * 2.0**random_bits).astype(np.int64)
        if by is not None:
            keys |= by[first : first + _SLICE].astype(np.int64) << random_bits
        part |= keys << index_bits
    packed.sort()
    packed &= (1 << index_bits) - 1
    return packed


def permute(places: Ids, count: int, *seed: object) -> Ids:
    """Return `permutation[places]` for a permutation of `range(count)`, without building it.

    A Feistel network permutes the next power of four, and is applied again until it lands in range.
    """
    half = max(2, -(-(count - 1).bit_length() // 2))
    salts = (uniform(np.arange(6), *seed) * 2.0**53).astype(np.uint64)
    values = places.astype(np.uint64)
    outside = np.arange(len(places))  # the values that have not yet landed in range
    while len(outside):
        left, right = values[outside] >> np.uint64(half), values[outside] & np.uint64(2**half - 1)
        for salt in salts:
            mixed = (right + salt) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ mixed >> np.uint64(64 - half)
        values[outside] = left << np.uint64(half) | right
        outside = outside[values[outside] >= count]
    return values.astype(np.int64)


def subset(count: int, limit: int | None, seed: int) -> Ids:
    """Return the rows that `data.limit` keeps: a random choice, in ascending order."""
    rows = np.arange(count)
    if limit is None:
        return rows
    return np.sort(order_of(uniform(rows, "limit", seed))[:limit])
