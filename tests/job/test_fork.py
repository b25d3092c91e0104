"""A job that was opened before a fork works in both processes."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

SETUP = """
import gc, os, signal, sys, threading
import numpy as np
import gpu_sampling as gs
from gpu_sampling.job.job import get_context

X, y = gs.paper_pool(2000)
np.savetxt("pool.csv", X, delimiter=",", header="a,b", comments="")

def run_in_child(function):
    if not (pid := os.fork()):
        signal.alarm(60)
        function()
        sys.exit()  # runs the exit handlers
    assert os.waitpid(pid, 0)[1] == 0
"""


def run_script(directory, code):
    (directory / "temporary").mkdir()
    variables = {"TMPDIR": str(directory / "temporary"), "GPU_SAMPLING_THREADS": "2", "OMP_NUM_THREADS": "2"}
    command = [sys.executable, "-c", SETUP + code]
    completed = subprocess.run(
        command, cwd=directory, env=os.environ | variables, capture_output=True, text=True
    )
    assert completed.returncode == 0, completed.stderr
    return completed.stdout.split()


def test_parent_sees_labels_of_child(tmp_path):
    code = """
job = gs.Job("pool.csv", directory="job", random_state=0)
job.learn(range(300), y[:300])
job.pick(5)
run_in_child(lambda: (job.learn(rows := job.pick(5), y[rows]), job.suspects(5)))
print(len(job.labels))
"""
    assert run_script(tmp_path, code) == ["305"]


def test_child_trains_openmp_learner_that_parent_has_used(tmp_path):
    code = """
from sklearn.ensemble import HistGradientBoostingClassifier

job = gs.Job(X, random_state=0, learner=HistGradientBoostingClassifier(max_iter=2))
job.learn(range(300), y[:300])
job.pick(5)
run_in_child(lambda: (job.learn(range(300, 400), y[300:400]), print(len(job.detector.predict(X)))))
"""
    assert run_script(tmp_path, code) == ["2000"]


def test_exiting_child_keeps_parsed_table_of_parent(tmp_path):
    code = """
job = gs.Job("pool.csv", random_state=0)
run_in_child(lambda: job.pick(5))
print(bool(os.listdir("temporary")))
"""
    assert run_script(tmp_path, code) == ["True"]
    assert not list((tmp_path / "temporary").iterdir())


def test_parsed_table_is_deleted_by_the_last_process(tmp_path):
    code = """
job = gs.Job("pool.csv", random_state=0)
reader, writer = os.pipe()
if os.fork():
    del job
    gc.collect()
    os.write(writer, b"1")
    os.wait()
else:
    os.read(reader, 1)
    print(bool(os.listdir("temporary")))
"""
    assert run_script(tmp_path, code) == ["True"]
    assert not list((tmp_path / "temporary").iterdir())


def test_child_does_not_wait_for_locks_of_another_thread(tmp_path):
    code = """
context, is_held = get_context(gs.Job(X)), threading.Event()

def commit(callback):
    with context.hold_snapshot(), context.transaction():
        callback()

threading.Thread(target=commit, args=[lambda: (is_held.set(), threading.Event().wait())], daemon=True).start()
is_held.wait()
run_in_child(lambda: commit(lambda: print("committed")))
"""
    assert run_script(tmp_path, code) == ["committed"]


def test_child_does_not_use_dask_client_of_parent(tmp_path):
    pytest.importorskip("distributed")
    code = """
from distributed import LocalCluster

with LocalCluster(n_workers=1, processes=False, dashboard_address=None) as cluster, gs.connected(cluster):
    run_in_child(lambda: (print(len(gs.sample("pool.csv", 5)), flush=True), os._exit(0)))
"""
    assert run_script(tmp_path, code) == ["5"]
