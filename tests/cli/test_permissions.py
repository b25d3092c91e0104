"""No output is more readable than its input table."""

import os
import stat
from pathlib import Path

import numpy as np
import pytest

import gpu_sampling as gs

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs file modes")


@pytest.fixture(autouse=True)
def default_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


def get_modes(*roots):
    """Return the sets of file modes and of directory modes under `roots`."""
    paths = [path for root in map(Path, roots) for path in (root, *root.rglob("*"))]
    file_modes = {stat.S_IMODE(path.stat().st_mode) for path in paths if not path.is_dir()}
    directory_modes = {stat.S_IMODE(path.stat().st_mode) for path in paths if path.is_dir()}
    return file_modes, directory_modes


def write_all_outputs(cli, table):
    """Write every type of output for `table`, and return their file modes and directory modes."""
    cli.label_round(table, "--seed", 0)
    cli.label_round("--audit", "-n", 20)
    cli("report", "--job", "job")
    cli("sample", table, "-n", 3, "-o", "sample.parquet")
    cli("score", "job/detector.npz", table, "-o", "scores.csv")
    gs.Job(table).detector.save("saved.npz")
    gs.load("job/detector.npz").save("resaved.npz")
    return get_modes("job", "sample.parquet", "scores.csv", "saved.npz", "resaved.npz")


@pytest.mark.parametrize(("mode", "directory_mode"), [(0o600, 0o700), (0o640, 0o750), (0o644, 0o755)])
def test_outputs_inherit_table_permissions(cli, mode, directory_mode):
    Path("parts.csv").chmod(mode)
    assert write_all_outputs(cli, "parts.csv") == ({mode}, {directory_mode})


@pytest.mark.parametrize("private_path", ["pool", "pool/parts.csv"])
def test_outputs_inherit_private_directory_or_file_permissions(cli, private_path):
    Path("pool").mkdir()
    Path("parts.csv").rename("pool/parts.csv").chmod(0o644)
    Path(private_path).chmod(0o700)
    assert write_all_outputs(cli, "pool") == ({0o600}, {0o700})


def test_permissions_follow_later_change_to_table(cli):
    write_all_outputs(cli, "parts.csv")
    Path("parts.csv").chmod(0o600)
    cli.pick_sheet()
    cli("sample", "parts.csv", "-n", 3, "-o", "sample.parquet")
    assert get_modes("job", "sample.parquet") == ({0o600}, {0o700})


def test_job_inherits_memmap_permissions(tmp_path):
    np.save(tmp_path / "pool.npy", gs.paper_pool(500)[0])
    (tmp_path / "pool.npy").chmod(0o600)
    gs.Job(np.load(tmp_path / "pool.npy", mmap_mode="r"), directory=tmp_path / "job").pick(5)
    assert get_modes(tmp_path / "job") == ({0o600}, {0o700})
