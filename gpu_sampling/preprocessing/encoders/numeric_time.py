"""Timestamps that a pool stores as numbers. The ONNX input is then that number, and not seconds."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gpu_sampling.io.time_format import (
    DAY,
    EPOCH_RANGES,
    HOUR,
    MINUTE,
    SPREADSHEET_UNIX_EPOCH,
    list_month_starts,
)

if TYPE_CHECKING:
    from gpu_sampling.utils.onnx_graph import Tensor

# The keys are stored in files. Each has its units per second, and its value at 1970-01-01.
_LINEAR_FORMATS = {
    "Unix milliseconds": (1e3, 0),
    "Unix microseconds": (1e6, 0),
    "Unix nanoseconds": (1e9, 0),
    "spreadsheet serial days": (1 / DAY, SPREADSHEET_UNIX_EPOCH),
}
_DIGITS = "YYYYMMDDhhmmss"  # a packed format is a prefix of this
_MONTH_YEAR = "MM.YYYY"
NUMBER_FORMATS = {"", _MONTH_YEAR, *_LINEAR_FORMATS, *(_DIGITS[:count] for count in (6, 8, 12, 14))}
_FIRST_YEAR, _LAST_YEAR = 1900, 2200


def infer_number_format(numbers: np.ndarray) -> str:
    """Follows `parse_datetimes`. The result is "" for Unix seconds, or if there are no numbers."""
    if not len(numbers):
        return ""
    value = np.sort(numbers)[len(numbers) // 2]
    for name, (low, high) in zip(("", *_LINEAR_FORMATS), (*EPOCH_RANGES, (366, 100_000)), strict=True):
        if low <= value <= high:
            return name
    return _MONTH_YEAR if value < 13 else _DIGITS[: len(f"{value:.0f}")]


def convert_from_seconds(seconds: np.ndarray, number_format: str) -> np.ndarray:
    if number_format in _LINEAR_FORMATS:
        scale, origin = _LINEAR_FORMATS[number_format]
        return seconds * scale + origin
    texts = np.nan_to_num(seconds).round().astype("datetime64[s]").astype(str)
    for separator in "-T:":
        texts = np.strings.replace(texts, separator, "")
    numbers = np.strings.slice(texts, 6 if number_format == _MONTH_YEAR else len(number_format)).astype(float)
    numbers = numbers % 100 + numbers // 100 / 1e4 if number_format == _MONTH_YEAR else numbers
    return np.where(np.isnan(seconds), np.nan, numbers)


def build_seconds(numbers: Tensor, number_format: str) -> Tensor:
    """Add the inverse of `convert_from_seconds` to the graph of (m, 1) `numbers`."""
    if number_format in _LINEAR_FORMATS:
        scale, origin = _LINEAR_FORMATS[number_format]
        return ((numbers - origin) / scale * 1e3).apply("Round") / 1e3
    if number_format == _MONTH_YEAR:
        numbers = ((numbers - np.floor(numbers)) * 1e6 + np.floor(numbers)).apply("Round")
    if number_format in (_MONTH_YEAR, _DIGITS[:6]):
        numbers, number_format = numbers * 100 + 1, _DIGITS[:8]
    # The digits up to the end of each field. A field is its prefix minus 100 times the previous prefix.
    prefixes = np.floor(numbers * 10.0 ** (len(_DIGITS) - len(number_format)) / 100.0 ** np.arange(5, -1, -1))
    to_fields = np.eye(6) - 100 * np.eye(6, k=1)
    months = prefixes.apply_affine(to_fields @ [12, 1, 0, 0, 0, 0], -12 * _FIRST_YEAR - 1)
    starts = list_month_starts(12 * (_FIRST_YEAR - 1970), 12 * (_LAST_YEAR - 1970)) * DAY
    indices = months.replace_where(np.isnan(months), 0).clip(0, len(starts) - 1).astype(np.int64)
    offsets = (prefixes @ to_fields).apply_affine(np.array([0, 0, DAY, HOUR, MINUTE, 1], float), -DAY)
    return indices.look_up(starts) + offsets
