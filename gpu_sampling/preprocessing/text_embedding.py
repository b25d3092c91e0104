"""The vectors of texts in the feature store, keyed by a hash of the text, so that each is encoded once.

They are appended in immutable segment files. A segment has its n 64-bit keys, then n rows of a float32
vector and its 32-bit checksum. A vector that is absent or corrupt is encoded again when it is read.
"""

import hashlib
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import batched
from pathlib import Path

import numpy as np
import pyarrow as pa

from gpu_sampling.backends.array_utils import find_rows
from gpu_sampling.io.arrow import to_arrow, to_numpy
from gpu_sampling.preprocessing.embedding_model import EmbeddingModel
from gpu_sampling.utils.atomic import SourcePaths, make_directory, write_atomically

_WINDOW_TEXTS = 8192  # sorted by length together, so that a batch needs little padding
_TEXTS_PER_CALL = 256  # the model divides them into batches
# A segment is written after this time, or this fraction of the time so far: all that a kill can lose.
_CHECKPOINT_SECONDS, _CHECKPOINT_FRACTION = 1.0, 0.05
_recent: dict[tuple[str, str], np.ndarray] = {}  # by revision and text


def hash_texts(cells: pa.Array) -> np.ndarray:
    """A missing value, which is "", has the key 0."""
    texts = cells.cast(pa.binary()).to_pylist()
    digests = [hashlib.blake2b(text, digest_size=8).digest() if text else bytes(8) for text in texts]
    return np.frombuffer(b"".join(digests), "<i8")


def list_segments(model: EmbeddingModel) -> tuple[Path, ...]:
    return tuple(path for store in model.stores for path in store.directory.glob(f"{model.entry_name}-*.bin"))


def find_new_keys(model: EmbeddingModel, keys: np.ndarray) -> np.ndarray:
    is_stored = find_rows(_build_index(list_segments(model), model.dimension)[0], keys)[1]
    return keys[~is_stored & (keys != 0)]


def embed_texts(model: EmbeddingModel, cells: pa.Array) -> np.ndarray:
    """Return (len(cells), dimension) unit vectors."""
    encoded, paths = cells.dictionary_encode(), list_segments(model)
    stored_keys, segments, rows = _build_index(paths, model.dimension)
    indices, is_stored = find_rows(stored_keys, keys := hash_texts(encoded.dictionary))
    vectors, found = np.zeros((len(keys), model.dimension), np.float32), np.flatnonzero(is_stored)
    for segment in np.unique(found_segments := segments[indices[found]]):
        selected = found[found_segments == segment]
        try:
            words = _map_segment(paths[segment], model.dimension)[1][rows[indices[selected]]]
            if (words[:, -1] != _compute_checksums(keys[selected], words)).any():
                raise ValueError("checksum mismatch")
            vectors[selected] = words[:, :-1].view("<f4")
        except (OSError, ValueError, IndexError):
            is_stored[selected] = False
            with suppress(OSError):
                paths[segment].unlink()
    if (is_new := ~is_stored & (keys != 0)).any():
        vectors[is_new] = _encode_recent_texts(model, encoded.dictionary.filter(to_arrow(is_new)).to_pylist())
    # A missing text, or one with no known token, is as far from every other text as an unrelated one.
    vectors[~vectors.any(axis=1)] = model.dimension**-0.5
    return vectors[to_numpy(encoded.indices).astype(np.intp)]


def _encode_recent_texts(model: EmbeddingModel, texts: list[str]) -> list[np.ndarray]:
    """Dicts bypass the store, and each of a detector's methods would encode them again."""
    known = {text: vector for text in texts if (vector := _recent.get((model.revision, text))) is not None}
    if new_texts := [text for text in texts if text not in known]:
        known.update(zip(new_texts, model.encode_texts(new_texts), strict=True))
        if len(_recent) > _WINDOW_TEXTS:
            _recent.clear()
        _recent.update({(model.revision, text): known[text] for text in new_texts})
    return [known[text] for text in texts]


def add_texts(
    model: EmbeddingModel, items: Iterable[tuple[int, str]], count: int, sources: SourcePaths
) -> None:
    """Encode `count` pairs of a key and its text into the last store. An interruption keeps those done."""
    from tqdm import tqdm

    def write_segment() -> None:
        words = np.empty((sum(map(len, blocks)), model.dimension + 1), "<u4")
        np.concatenate(blocks, out=words[:, :-1].view("<f4"))
        words[:, -1] = _compute_checksums(segment_keys := np.array(keys[: len(words)], "<i8"), words)
        del keys[:], blocks[:]
        make_directory(directory := model.stores[-1].directory, sources)
        path = directory / f"{model.entry_name}-{os.urandom(8).hex()}.bin"
        with write_atomically(path, sources, is_cache=True) as temporary_path:
            temporary_path.write_bytes(b"".join([segment_keys.data, words.data]))

    keys: list[int] = []
    blocks: list[np.ndarray] = []
    windows = (sorted(window, key=lambda item: -len(item[1])) for window in batched(items, _WINDOW_TEXTS))
    start = saved = time.monotonic()
    with tqdm(desc="Embedding", total=count, unit=" texts", delay=0.5, mininterval=1) as progress:
        try:
            for batch in (batch for window in windows for batch in batched(window, _TEXTS_PER_CALL)):
                keys += [key for key, _ in batch]
                blocks.append(model.encode_texts([text for _, text in batch]))
                progress.update(len(batch))
                interval = max(_CHECKPOINT_SECONDS, _CHECKPOINT_FRACTION * (saved - start))
                if time.monotonic() > saved + interval or len(keys) >= _WINDOW_TEXTS:
                    write_segment()
                    saved = time.monotonic()
        finally:
            if blocks:
                write_segment()


@lru_cache(2)
def _build_index(paths: tuple[Path, ...], dimension: int) -> tuple[np.ndarray, ...]:
    """Return the sorted keys, and each one's segment and row in it."""
    blocks = [np.zeros(0, np.int64)] * (len(paths) + 1)
    for index, path in enumerate(paths):
        with suppress(OSError, ValueError):  # deleted or truncated
            blocks[index] = np.array(_map_segment(path, dimension)[0])
    order = np.argsort(keys := np.concatenate(blocks))
    segments = np.repeat(np.arange(len(blocks), dtype=np.int32), list(map(len, blocks)))
    rows = np.concatenate([np.arange(len(block), dtype=np.int32) for block in blocks])
    return keys[order], segments[order], rows[order]


def _map_segment(path: Path, dimension: int) -> tuple[np.ndarray, np.ndarray]:
    count = len(words := np.memmap(path, "<u4", "r")) // (dimension + 3)
    return words[: 2 * count].view("<i8"), words[2 * count :].reshape(count, dimension + 1)


def _compute_checksums(keys: np.ndarray, words: np.ndarray) -> np.ndarray:
    return words[:, :-1].sum(axis=1, dtype=np.uint32) + keys.astype(np.uint32)
