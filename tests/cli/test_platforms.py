"""File systems that refuse optional calls, and Windows's paths, which are simulated."""

import errno
import ntpath
import os
import stat
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from cli_tools import read_stored_labels

import gpu_sampling as gs
from gpu_sampling.job.dataset import parts
from gpu_sampling.job.job import get_context
from gpu_sampling.reports import files

pytestmark = pytest.mark.skipif(os.name != "posix", reason="patches POSIX calls")


def refuse_call(monkeypatch, name, error_name):
    def raise_error(*args, **kwargs):
        raise OSError(number := getattr(errno, error_name), os.strerror(number))

    monkeypatch.setattr(name, raise_error)


@pytest.mark.parametrize(
    ("call", "error_name"),
    [
        ("os.fsync", "EINVAL"),
        ("os.fsync", "ENOTSUP"),
        ("os.chmod", "ENOSYS"),
        ("os.chown", "EPERM"),
        ("os.utime", "ENOTSUP"),
        ("os.listxattr", "ENOTSUP"),
        ("fcntl.flock", "ENOLCK"),
        ("fcntl.flock", "ENOSYS"),
    ],
)
def test_job_runs_without_optional_call(cli, monkeypatch, call, error_name):
    Path("parts.csv").chmod(0o640)
    refuse_call(monkeypatch, call, error_name)
    labels = cli.label_round("parts.csv", "--seed", 0)
    cli("report", "--job", "job")
    assert read_stored_labels() == labels
    assert not list(Path().rglob(".partial-*"))


def test_commands_exclude_each_other_without_flock(cli, monkeypatch):
    refuse_call(monkeypatch, "fcntl.flock", "ENOLCK")
    job, other = (gs.Job("parts.csv", directory="job") for _ in range(2))
    get_context(job).store.lock_timeout_seconds = 0.01
    with get_context(other).store.lock_commands(), pytest.raises(gs.InputError, match="Another command"):
        job.pick(5)


@pytest.mark.parametrize(("number", "exit_code"), [(errno.EINVAL, 0), (errno.EACCES, 0), (errno.EIO, 2)])
def test_directory_sync_fails_only_on_write_error(cli, monkeypatch, number, exit_code):
    def sync_only_files(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", sync_only_files)
    assert cli.get_exit_code("sample", "parts.csv", "-n", 5, "-o", "out.csv") == exit_code


@pytest.mark.parametrize(
    ("path", "expected"), [(r"C:\data\a.csv", "../data/a.csv"), (r"D:\a.csv", "D:/a.csv")]
)
def test_windows_path_is_stored_with_slashes(monkeypatch, path, expected):
    monkeypatch.setattr(parts, "os", SimpleNamespace(path=ntpath))
    assert parts.make_relative(path, r"C:\job") == expected


def test_job_on_another_drive_reopens(cli, monkeypatch):
    monkeypatch.setattr(os.path, "relpath", lambda *_: ntpath.relpath(r"D:\a.csv", r"C:\job"))
    labels = cli.label_round("parts.csv", "--seed", 0)
    assert gs.Job(directory="job").labels == labels


def test_files_on_several_drives_keep_their_full_names(monkeypatch):
    names = [r"C:\data\a.csv", r"D:\data\a.csv"]
    spans = [SimpleNamespace(start=i, fragment=SimpleNamespace(source_name=n)) for i, n in enumerate(names)]
    monkeypatch.setattr(files, "os", SimpleNamespace(path=ntpath))
    monkeypatch.setattr(files, "Path", lambda name: SimpleNamespace(absolute=lambda: name))
    assert files._get_file_names(SimpleNamespace(paths=names, spans=spans), np.array([1, 0])) == names[::-1]
