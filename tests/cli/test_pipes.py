"""A table on standard input is read like the same table in a file."""

import gzip
import io
import sys

import numpy as np
import pandas as pd
import pytest

import gpu_sampling as gs
from gpu_sampling.cli import main
from gpu_sampling.job.job import get_context

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)).round(3), columns=["x", "y"])
CSV = FRAME.to_csv(index=False).encode()


@pytest.fixture
def run_with_stdin(monkeypatch):
    def run_with_stdin(content, *args):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        return main(list(map(str, args)))

    return run_with_stdin


@pytest.mark.parametrize(
    "content", [CSV, gzip.compress(CSV), FRAME.to_parquet()], ids=["csv", "gz", "parquet"]
)
def test_sample_from_stdin_matches_file(run_with_stdin, content, tmp_path, capsys):
    (tmp_path / "a.csv").write_bytes(CSV)
    assert main(["sample", str(tmp_path / "a.csv"), "-n", "5"]) == 0
    expected = capsys.readouterr().out
    assert run_with_stdin(content, "sample", "-", "-n", 5) == 0
    assert capsys.readouterr().out == expected


def test_job_stores_piped_table_and_rejects_different_one(run_with_stdin, tmp_path, capsys):
    args = ["pick", "-", "--job", tmp_path / "job", "-n", 5]
    assert run_with_stdin(b"", *args) == 2
    assert "Read 0 bytes" in capsys.readouterr().err
    assert run_with_stdin(b"x,y\n", *args) == 2
    assert run_with_stdin(CSV, *args) == 0
    assert run_with_stdin(CSV, *args) == 0  # the same table is accepted again
    assert run_with_stdin(CSV + b"1,2\n", *args) == 2
    assert "another table" in capsys.readouterr().err
    (tmp_path / "job").rename(tmp_path / "moved")
    job = gs.Job(directory=tmp_path / "moved")
    np.testing.assert_array_equal(get_context(job).input.source.take_rows(np.arange(60)).dense, FRAME)
