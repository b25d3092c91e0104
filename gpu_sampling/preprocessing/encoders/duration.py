"""Duration columns, encoded as seconds."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gpu_sampling.io.arrow import is_numeric, to_arrow
from gpu_sampling.io.time_format import DAY, HOUR, MINUTE, parse_durations
from gpu_sampling.preprocessing.column_profile import (
    LOW_CARDINALITY,
    ColumnChunk,
    ColumnProfile,
    suggest_repair,
)
from gpu_sampling.preprocessing.encoders.base import ColumnEncoder
from gpu_sampling.preprocessing.encoders.number import ScalarEncoder
from gpu_sampling.utils.serialization import declare_field

_DURATION_TOKENS = {"duration", "elapsed", "length", "wait", "delay", "spent", "worked", "hours"}
_MAX_CLOCK_MEDIAN = 6 * HOUR  # most times of day are later, and most durations written as h:mm are shorter


@dataclass(frozen=True)
class DurationEncoder(ScalarEncoder):
    clock_unit_seconds: int = declare_field("short_clock", default=MINUTE)  # the seconds in "0:01"

    column_type = "duration"
    heading = "Durations, in seconds"
    onnx_description = "A duration in seconds. NaN is a missing value."

    @classmethod
    def is_applicable(cls, profile: ColumnProfile) -> bool:
        if is_numeric(profile.sample):
            return False
        arrow_type = to_arrow(profile.sample).type
        if not profile.has_non_numeric and not pa.types.is_time(arrow_type):
            return bool(pa.types.is_duration(arrow_type))
        # Bare numbers and "5 m", which may be metres, can be parsed but do not indicate a duration.
        if profile.compute_match_fraction(r"\d:\d\d|\d ?(?:[a-ln-zµμ]|m[a-z]|[A-Z][A-Za-z])|^-?PT?\d") < 0.05:
            return False
        seconds, is_invalid = parse_durations(profile.non_missing, profile.cell_format, MINUTE)
        if not profile.is_mostly_parsed(~np.isnan(seconds), is_invalid):
            return False
        if len(profile.distinct) <= LOW_CARDINALITY and np.isnan(seconds).any():
            return False  # "30 days", "60 days", "on receipt"
        if profile.compute_match_fraction(r"^\d\d?:\d\d") > 0.5 and np.nanmax(seconds) <= DAY:
            return np.nanmedian(seconds) < _MAX_CLOCK_MEDIAN or profile.has_name_token(_DURATION_TOKENS)
        return True

    @classmethod
    def fit(cls, profile: ColumnProfile) -> ColumnEncoder:
        """In a column that also has 1:02:03, 59:30 is minutes and seconds."""
        if profile.compute_match_fraction(r"^\d+:\d\d$") and profile.compute_match_fraction(r":\d\d:"):
            return cls(profile.name, clock_unit_seconds=1)
        return cls(profile.name)

    def encode_chunks(self, *chunks: ColumnChunk) -> np.ndarray:
        (chunk,) = chunks
        seconds, is_invalid = parse_durations(chunk.cells, chunk.cell_format, self.clock_unit_seconds)
        if is_invalid.any():
            raise chunk.make_cell_error(int(is_invalid.argmax()), "duration", *suggest_repair(self.name))
        return seconds[None]

    def is_valid(self) -> bool:
        return self.clock_unit_seconds in (1, MINUTE)
