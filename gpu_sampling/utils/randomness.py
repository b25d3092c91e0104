"""Independent random streams from one seed."""

import hashlib
import numbers
import secrets
from typing import NamedTuple

import numpy as np

from gpu_sampling.utils.errors import InputError

type RandomState = int | np.random.Generator | np.random.RandomState | None


class RandomStream(NamedTuple):
    """The 64-bit salts that give each row its random number; see `backends.hashing`."""

    lane: int
    tile: int
    row: int


def resolve_seed(random_state: RandomState) -> int:
    """None gives a new random seed, without using NumPy's global generator."""
    if random_state is None:
        return secrets.randbits(63)
    if isinstance(random_state, np.random.Generator | np.random.RandomState):
        return int.from_bytes(random_state.bytes(8), "little") >> 1
    if isinstance(random_state, numbers.Integral) and random_state >= 0:
        return int(random_state)
    raise InputError(
        f"The seed must be a whole number, 0 or more, or a NumPy generator; got {random_state!r}."
    )


def make_stream(seed: int, purpose: str, excluded: np.ndarray | None = None) -> RandomStream:
    """Derive the stream for one draw.

    The rows that a draw did not select have large random numbers in its stream, so a later draw from those
    rows needs an independent stream. `excluded` is therefore part of the salt.
    """
    digest = hashlib.blake2b(f"{seed}/{purpose}/".encode(), digest_size=24)
    if excluded is not None:
        digest.update(excluded.astype("<i8").tobytes())
    return RandomStream(*np.frombuffer(digest.digest(), "<u8").tolist())


def make_generator(seed: int, purpose: str) -> np.random.Generator:
    return np.random.default_rng(make_stream(seed, purpose))


def subsample_rows(n_rows: int, size: int, seed: int, purpose: str) -> np.ndarray:
    """Sample at most `size` row indices uniformly without replacement, sorted, without scanning the pool."""
    if n_rows <= size:
        return np.arange(n_rows)
    return np.sort(make_generator(seed, purpose).choice(n_rows, size, replace=False, shuffle=False))


def map_ranks_to_rows(excluded: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return the row indices that have `ranks` among the rows not in `excluded` (sorted and unique)."""
    return ranks + np.searchsorted(excluded - np.arange(len(excluded)), ranks, side="right")
