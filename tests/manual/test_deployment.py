"""Runs the deployment page's service in Waitress, and its nightly job in a shell, as the page shows them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pandas as pd
import pytest
from manual_pages import CODE_BLOCK_PATTERN, REPOSITORY_ROOT
from sample_files import make_export_table, write_detector

import gpu_sampling as gs

PAGE_TEXT = (REPOSITORY_ROOT / "docs" / "deployment.md").read_text("utf-8")
NIGHTLY_JOB, SERVICE, SERVICE_COMMANDS = (block["code"] for block in CODE_BLOCK_PATTERN.finditer(PAGE_TEXT))
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("deployment")
    write_detector(directory / "saved.npz")
    return directory


@pytest.fixture(scope="module")
def service_url(directory):
    (directory / "service.py").write_text(SERVICE)
    argv = SERVICE_COMMANDS.split(" &")[0].replace(":8080", ":0").split()
    with subprocess.Popen(argv, cwd=directory, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(line for line in server.stderr if "Serving on" in line).split()[-1] + "/score"
        finally:
            server.terminate()


def post_json(url, body):
    request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
        return json.load(response)


def run_nightly_job(directory, table):
    table.to_csv(directory / "new.csv", index=False)
    options = {"cwd": directory, "env": ENVIRONMENT, "capture_output": True, "text": True}
    return subprocess.run(["sh", "-ec", NIGHTLY_JOB], **options)


def test_service_has_ten_lines():
    assert len(SERVICE.splitlines()) <= 10


def test_service_returns_the_scores_of_a_frame(directory, service_url):
    table = make_export_table()[:20]
    expected = gs.load(directory / "saved.npz").decision_function(table)
    np.testing.assert_allclose(post_json(service_url, table.to_dict("records"))["score"], expected, atol=1e-4)


def test_service_answers_the_documented_request(service_url):
    rows = json.loads(re.search(r"--json '(.*)'", SERVICE_COMMANDS)[1])
    assert post_json(service_url, rows)["in_range"] == [True]


def test_service_names_a_missing_column(service_url):
    with pytest.raises(HTTPError, match="400") as raised:
        post_json(service_url, [{"amount": 1, "age": 1, "site": "north"}])
    with raised.value as response:
        assert "speed" in json.load(response)["error"]


def test_service_does_not_score_a_path(directory, service_url):
    make_export_table().to_csv(directory / "private.csv", index=False)
    with pytest.raises(HTTPError) as raised:
        post_json(service_url, ["private.csv"])
    raised.value.close()


def test_nightly_job_writes_the_flagged_rows(directory):
    table = make_export_table()
    assert run_nightly_job(directory, table).returncode == 0
    expected = np.flatnonzero(gs.load(directory / "saved.npz").predict(table))
    np.testing.assert_array_equal(pd.read_parquet(directory / "flagged.parquet")["row"], expected)


def test_nightly_job_fails_on_drift(directory):
    table = make_export_table()
    assert run_nightly_job(directory, table.assign(age=table["age"] * 12)).returncode == 1
