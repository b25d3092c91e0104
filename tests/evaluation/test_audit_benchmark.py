"""bench/audit.py uses internal APIs, so a change to them could break it unnoticed."""

import importlib
from pathlib import Path

import gpu_sampling as gs


def test_all_studies_run_and_intervals_cover_count(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    audit = importlib.import_module("audit")
    job = audit.train_job(*gs.paper_pool(5000), seed=0)
    results = [study(audit.SimulatedJob(job, seed=0)) for study in audit.STUDIES.values()]
    covered = [metrics["count coverage"] for metrics in results if "count coverage" in metrics]
    assert len(covered) >= 10
    assert sum(covered) >= 0.8 * len(covered)
