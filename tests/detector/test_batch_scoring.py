import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import gpu_sampling as gs
from gpu_sampling.cli import main


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("with_text", [False, True])
def test_score_command_equals_decision_function_bit_for_bit(tmp_path, dtype, with_text):
    X, y = gs.paper_pool(30_000, 16)
    frame = pd.DataFrame(X.astype(dtype)).add_prefix("x")
    if with_text:
        frame["note"] = [
            f"order {row % 997} was {'very late' if rare else 'on time'}" for row, rare in enumerate(y)
        ]
    table_path, detector_path, output_path = (
        str(tmp_path / name) for name in ("table.parquet", "detector.npz", "scores.parquet")
    )
    frame.to_parquet(table_path)
    job = gs.Job(table_path, random_state=0)
    rows = np.union1d(np.arange(200), np.flatnonzero(y)[:30])
    job.learn(rows, y[rows])
    job.detector.save(detector_path)

    assert main(["score", detector_path, table_path, "--output", output_path]) == 0

    expected = gs.load(detector_path).decision_function(table_path)
    assert_array_equal(pd.read_parquet(output_path)["score"].to_numpy(), expected, strict=True)
