"""One seed's picks and scores, so that a refactoring cannot change them unnoticed.

A change of algorithm does change them. Then regenerate the file: python tests/job/test_pinned.py
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpu_sampling as gs

PINNED_PATH = Path(__file__).with_name("pinned.json")
X, Y = gs.paper_pool(3000, 3)
FRAME = pd.DataFrame(X, columns=list("abc")).assign(kind=np.resize(["x", "y", "z"], 3000))
POOLS = {"array": X, "frame": FRAME.assign(b=FRAME.b.mask(np.arange(3000) % 20 == 0))}


def run_job(pool):
    job, queried = gs.Job(pool, random_state=0), []
    for query in (job.pick, job.pick, job.pick, job.audit):
        rows = query(20).tolist()
        job.learn(rows, Y[rows])
        queried.append(rows)
    scores = np.asarray(job.detector.decision_function(pool[:20]), float)
    return {"offered": queried, "scores": scores.round(5).tolist()}


@pytest.mark.parametrize("name", POOLS)
def test_picks_and_scores_match_pinned_values(name):
    actual, pinned = run_job(POOLS[name]), json.loads(PINNED_PATH.read_text())[name]
    assert actual["offered"] == pinned["offered"]
    np.testing.assert_allclose(actual["scores"], pinned["scores"], atol=1e-3)


if __name__ == "__main__":
    PINNED_PATH.write_text(json.dumps({name: run_job(pool) for name, pool in POOLS.items()}) + "\n")
