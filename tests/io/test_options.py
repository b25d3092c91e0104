"""The stored form of `ReadOptions` is part of the job format."""

import pytest

from gpu_sampling.io.options import ReadOptions
from gpu_sampling.utils.errors import InputError

STORED_OPTIONS = {
    "encoding": "cp1252",
    "delimiter": ";",
    "decimal": ",",
    "header": True,
    "skip_rows": 1,
    "skip_after_header": 2,
    "skip_footer": 3,
    "tab": "Sheet1",
    "missing": ["-999"],
    "numeric": ["weight"],
    "categorical": ["site"],
    "tidy": False,
    "date_order": "dmy",
}


def test_stored_keys_match_fields():
    assert ReadOptions(**STORED_OPTIONS).to_json() == STORED_OPTIONS


def test_stored_keys_are_read_in_any_order():
    assert ReadOptions.from_json(dict(reversed(STORED_OPTIONS.items()))) == ReadOptions(**STORED_OPTIONS)


def test_missing_key_takes_its_default():
    assert ReadOptions.from_json({"tidy": False}) == ReadOptions(tidy=False)


@pytest.mark.parametrize("stored", [{"separator": ";"}, None, [1]])
def test_invalid_stored_options_raise(stored):
    with pytest.raises(InputError, match="damaged"):
        ReadOptions.from_json(stored)
