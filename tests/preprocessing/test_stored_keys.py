"""The keys under which column encodings and scalers are stored are part of the file formats."""

import json

import numpy as np
import pytest

from gpu_sampling.preprocessing.encoders.registry import ENCODERS_BY_TYPE
from gpu_sampling.preprocessing.scaling import RobustScaler

STORED_FIELDS = {
    "left out": {"reason": "empty"},
    "number": {"lenient": True, "decimal": ",", "percent_is_one": True, "table_decimal": ","},
    "duration": {"short_clock": 1},
    "embedding": {"length": 3},
    "text": {},
    "category": {"levels": ["a", "b"], "codes": [1, 2], "rare": [2], "salt": "00", "variants": True},
    "sparse matrix": {"n_columns": 300, "kept": [4]},
    "timestamp": {
        "time_of_day": True,
        "weekday": False,
        "dated": True,
        "order": "dmy",
        "since": "start",
        "since_order": "mdy",
        "zone": "+01:00",
        "days": 28.5,
    },
}


@pytest.mark.parametrize("column_type", sorted(STORED_FIELDS))
def test_encoder_round_trips_with_stored_keys(column_type):
    stored = {"kind": column_type, "name": "x", "gaps": 2, **STORED_FIELDS[column_type]}
    column = ENCODERS_BY_TYPE[column_type].from_dict(stored)
    assert json.dumps(column.to_dict()) == json.dumps(stored)


def test_scaler_round_trips_with_stored_keys():
    stored = {
        "centre": [1.0],
        "scale": [2.0],
        "gap_columns": [0],
        "limits": [[-3.0], [3.0]],
        "gains": [1.0, 0.5],
        "logs": [[0.0]] * 5,
    }
    restored = RobustScaler.from_dict(stored).to_dict()
    assert json.dumps(restored, default=np.ndarray.tolist) == json.dumps(stored)
