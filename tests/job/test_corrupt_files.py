"""A flipped bit or a truncation gives a clear message or a rebuilt cache, and never other results."""

import re
import shutil
import zipfile
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

import gpu_sampling as gs
from gpu_sampling.utils.serialization import DESERIALIZATION_ERRORS, read_archive, write_archive

X, Y = gs.paper_pool(1500)


def flip_bit(content, index, bit):
    return content[:index] + bytes([content[index] ^ 1 << bit]) + content[index + 1 :]


def corrupt_array_header(content):
    """Flip a bit of the last array header's closing brace, or else of the middle byte."""
    headers = list(re.finditer(rb"\), }", content))
    return flip_bit(content, headers[-1].end() - 1 if headers else len(content) // 2, 0)


CORRUPTIONS = [corrupt_array_header, lambda content: content[: len(content) // 2], lambda content: b""]


@pytest.mark.parametrize("bit", range(8))
def test_no_flipped_bit_changes_an_archive(tmp_path, bit):
    values, path = np.arange(9000, dtype=np.uint8), tmp_path / "a.npz"  # longer than zipfile's read-ahead
    write_archive(path, {"values": values})
    content = path.read_bytes()
    for index in [*range(240, 430), *range(len(content) - 140, len(content))]:
        path.write_bytes(flip_bit(content, index, bit))
        with suppress(OSError, *DESERIALIZATION_ERRORS):
            assert read_archive(path)["values"].tobytes() == values.tobytes()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("corrupt")
    pd.DataFrame(X, columns=["a", "b"]).to_csv(root / "pool.csv", index=False)
    job = gs.Job(root / "pool.csv", directory=root / "job", random_state=0)
    job.learn(range(300), Y[:300])
    job.learn(rows := job.audit(50), Y[rows])
    job.estimate()
    job.detector.save(root / "detector.npz")
    return root


def get_estimate(root, directory):
    return str(gs.Job(root / "pool.csv", directory=directory).estimate())


@pytest.mark.parametrize("corrupt", CORRUPTIONS)
def test_corrupt_detector_raises(root, tmp_path, corrupt):
    (tmp_path / "a.npz").write_bytes(corrupt((root / "detector.npz").read_bytes()))
    with pytest.raises(gs.InputError, match="damaged or truncated"):
        gs.load(tmp_path / "a.npz")


def test_invalid_array_header_with_valid_checksum_raises(root, tmp_path):
    with zipfile.ZipFile(root / "detector.npz") as source, zipfile.ZipFile(tmp_path / "a.npz", "w") as target:
        for name in source.namelist():
            target.writestr(name, corrupt_array_header(source.read(name)))
    with pytest.raises(gs.InputError, match="damaged or truncated"):
        gs.load(tmp_path / "a.npz")


@pytest.mark.parametrize("corrupt", CORRUPTIONS)
def test_corrupt_audit_archive_is_reported(root, tmp_path, caplog, corrupt):
    directory = shutil.copytree(root / "job", tmp_path / "job")
    (path,) = directory.rglob("audit*.npz")
    path.write_bytes(corrupt(path.read_bytes()))
    get_estimate(root, directory)
    assert f"{path.name} is missing or damaged" in caplog.text


@pytest.mark.parametrize("corrupt", CORRUPTIONS)
@pytest.mark.parametrize("suffix", ["npz", "arrow", "scores", "json"])
def test_corrupt_cache_is_rebuilt(root, suffix, corrupt):
    expected = get_estimate(root, root / "job")
    paths = list(root.glob(f"job/cache/*.{suffix}"))
    assert paths
    for path in paths:
        path.write_bytes(corrupt(path.read_bytes()))
    assert get_estimate(root, root / "job") == expected
