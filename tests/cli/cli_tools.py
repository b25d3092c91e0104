"""A small table with known labels, a simulated annotator, and a subprocess runner."""

import csv
import io
import subprocess
import sys
from pathlib import Path

import numpy as np

N_ROWS = 600
HEADER = ["part id", "site", "heat", "speed", "noise"]
IS_RARE = np.arange(N_ROWS) % 20 == 7


def make_table_rows():
    """One row in twenty is rare, and has a high `heat`."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(N_ROWS, 3)) + np.outer(IS_RARE, [7, 0, 0])
    sites = rng.choice(["north", "south"], N_ROWS)
    return [[f"P{i:05d}", sites[i], *(f"{v:.3f}" for v in values[i])] for i in range(N_ROWS)]


def make_later_rows(row_count=N_ROWS):
    """The table's rows under new IDs."""
    return [[f"L{row_id}", *cells] for row_id, *cells in make_table_rows()[:row_count]]


def write_csv(path, lines):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(lines)


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def read_csv(path):
    return parse_csv(Path(path).read_text("utf-8-sig"))


def fill_sheet(sheet, answer=lambda row: int(IS_RARE[row]), output_path=None):
    """Label a CSV sheet with `answer(row)`, write it to `output_path` or in place, and return the labels."""
    lines = read_csv(sheet)
    answers = {int(line["row"]): answer(int(line["row"])) for line in lines}
    labelled_lines = [(line | {"label": answers[int(line["row"])]}).values() for line in lines]
    write_csv(output_path or sheet, [lines[0], *labelled_lines])
    return answers


def read_stored_labels(job="job"):
    path = Path(job, "labels.csv")
    return {int(line["row"]): int(line["label"]) for line in read_csv(path)} if path.exists() else {}


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


def run_subprocess(*args, setup_code="", **streams):
    """Run a command in a subprocess, after the Python statements in `setup_code`."""
    code = f"import os, sys\n{setup_code}\nfrom gpu_sampling.cli import main\nsys.exit(main())"
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run([sys.executable, "-B", "-c", code, *args], text=True, check=False, **streams)
