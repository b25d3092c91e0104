"""A detector of an earlier format is copied before it is replaced."""

import lzma
import shutil
from pathlib import Path

import pytest

import gpu_sampling as gs
from gpu_sampling.cli import main

SAMPLES = Path(__file__).parent
OLD_DETECTORS = {
    1: (SAMPLES / "version_1" / "detector.npz").read_bytes(),
    2: lzma.decompress((SAMPLES / "version_2" / "detectors" / "rbf.npz.xz").read_bytes()),
}


@pytest.fixture(autouse=True)
def old_job(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES / "version_1", tmp_path / "copy"))


@pytest.mark.parametrize("version", OLD_DETECTORS)
def test_report_keeps_old_detector_of_upgraded_job(version, capsys):
    Path("job/detector.npz").write_bytes(OLD_DETECTORS[version])
    gs.Job(directory="job").pick(5)
    for _ in range(2):
        assert main(["report", "--job", "job"]) == 0
    (backup,) = Path("job").glob("detector-*")
    assert backup.read_bytes() == OLD_DETECTORS[version]
    assert capsys.readouterr().err.count(backup.name) == 1


def test_save_keeps_old_detector():
    gs.load("detector.npz").save("detector.npz")
    (backup,) = Path().glob("detector-format-1-*.npz")
    assert backup.read_bytes() == OLD_DETECTORS[1]
