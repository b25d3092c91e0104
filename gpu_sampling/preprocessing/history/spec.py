"""`HistorySpec`: the definition of a table's history features. See docs/method/history.md."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpu_sampling.backends.types import Array
from gpu_sampling.preprocessing.encoders.base import ColumnEncoder
from gpu_sampling.utils.formatting import format_count, format_list
from gpu_sampling.utils.serialization import StateDict

# By statistic: the subject, and the reference with which it is compared.
_PHRASES = {
    "gap": ("time since {owner} previous event", ""),
    "count": ("{owner} {window} event count", ""),
    "rate": ("{window} event rate", "{owner} {baseline} rate"),
    "deviation": ("{column}", "{owner} {baseline} mean{adjustment}"),
    "shift": ("{window} mean of {column}", "{owner} {baseline} mean{adjustment}"),
    "spread": ("{window} spread of {column}", "{owner} {baseline} spread"),
    "mean": ("{owner} {window} mean of {column}", ""),
    "pair count": ("{owner} {window} count of this {column}", ""),
    "new pairs": ("{owner} {window} share of new {column} values", ""),
    "frequency": ("{owner} {baseline} share of this {column}", ""),
}


class HistoryFeature(NamedTuple):
    statistic: str
    entity: str  # "" if the table is one series
    column: str  # the value column, or the other column of a pair, or ""
    window: float

    @property
    def is_cumulative(self) -> bool:
        """Whether it moves with the length of the history, which may still be growing at the pool's end."""
        return self.statistic in ("pair count", "new pairs", "frequency")


class ValueTransform(NamedTuple):
    """asinh((value − origin) / scale): a logarithm if the origin is 0, and otherwise nearly linear."""

    origin: float = 0
    scale: float = 1
    category: str = ""  # a column whose effect on the transformed value is subtracted
    effects: tuple[float, ...] = ()  # indexed by the category's hash, modulo their count

    def transform_values(self, values: Array, xp: Any = np) -> Array:
        return xp.arcsinh((values - self.origin) / self.scale).clip(-32, 32)


@dataclass(frozen=True)
class HistorySpec:
    """It holds no entity's data."""

    entity_columns: tuple[str, ...]
    category_columns: tuple[str, ...]
    encoders: tuple[ColumnEncoder, ...]  # of the time column, then of the value columns
    transforms: tuple[ValueTransform, ...] = ()  # of the value columns
    windows: tuple[float, ...] = ()  # ascending, in seconds or in the unit of a numeric time column
    features: tuple[HistoryFeature, ...] = ()  # grouped by entity column, each group starting with "gap"
    start_time: float = 0  # of the pool
    has_custom_windows: bool = False

    @property
    def time_column(self) -> str:
        return self.encoders[0].name

    @cached_property
    def value_columns(self) -> tuple[str, ...]:
        return tuple(encoder.name for encoder in self.encoders[1:])

    @property
    def key_columns(self) -> tuple[str, ...]:
        return self.entity_columns + self.category_columns

    @property
    def input_names(self) -> list[str]:
        return [self.time_column, *self.value_columns, *self.key_columns]

    @property
    def time_units(self) -> dict[str, int]:
        is_number = self.encoders[0].column_type == "number"
        return {"step": 1} if is_number else {"day": 86_400, "hour": 3600, "minute": 60, "second": 1}

    @cached_property
    def output_names(self) -> list[str]:
        return [" relative to ".join(filter(None, self._format_phrases(f))) for f in self.features]

    @cached_property
    def output_slices(self) -> dict[str, slice]:
        """The outputs of each entity column, or of "" if the table is one series."""
        entities = [feature.entity for feature in self.features]
        return {e: slice(start := entities.index(e), start + entities.count(e)) for e in entities}

    def format_output(self, index: int, value: float) -> str:
        """Return `value` in natural units, such as "17.4 hours", "3" or "5.2×". NaN becomes ""."""
        statistic, _, column, _ = self.features[index]
        origin, scale, *_ = self._get_transform(column)
        if math.isnan(value):
            return ""
        if statistic == "mean":
            return f"{origin + scale * math.sinh(value):.4g}"
        if statistic in ("deviation", "shift") and origin:
            return f"{abs(value):.1f} standard deviations {'below' if value < 0 else 'above'}"
        amount = math.exp(value)
        if statistic == "gap":
            return ("at least " if amount > 0.9999 * self.windows[-1] else "") + self.format_duration(amount)
        if statistic in ("new pairs", "frequency"):
            return f"{value if statistic == 'new pairs' else amount:.0%}"
        if statistic in ("count", "pair count"):
            return f"{amount - 1:,.0f}" if value or not column else "0 (new)"
        return f"{amount:.2g}×" if amount < 10 else f"{amount:,.0f}×"

    def explain_output(self, index: int, value: float) -> str:
        if math.isnan(value):
            return f"{self.output_names[index]} is missing"
        subject, reference = self._format_phrases(self.features[index])
        return f"{subject} is {self.format_output(index, value)} {reference}".rstrip()

    def format_duration(self, duration: float) -> str:
        """Return text such as "30 days", or "50 steps" for a numeric time column."""
        units = self.time_units
        unit = next((name for name in units if duration >= 0.999 * units[name]), list(units)[-1])
        amount = f"{float(f'{duration / units[unit]:.3g}'):,.12g}"
        return f"{amount} {unit}" if amount == "1" else f"{amount} {unit}s"

    def describe_history(self) -> str:
        entities = f"by {format_list(self.entity_columns)}" if self.entity_columns else "of one series"
        windows = f"{', '.join(map(self.format_duration, self.windows))} of {self.time_column!r}"
        return f"{format_count(len(self.features), 'feature')} {entities}, over {windows}"

    def _get_transform(self, column: str) -> ValueTransform:
        return dict(zip(self.value_columns, self.transforms, strict=True)).get(column, ValueTransform())

    def _format_phrases(self, feature: HistoryFeature) -> list[str]:
        durations = map(self.format_duration, (feature.window, self.windows[-1]))
        window, baseline = (text.removesuffix("s").replace(" ", "-") for text in durations)
        owner = f"this {feature.entity}'s" if feature.entity else "the series'"
        category = self._get_transform(feature.column).category
        fields = {"owner": owner, "column": feature.column, "window": window, "baseline": baseline}
        fields["adjustment"] = category and f" (adjusted for {category})"
        return [template.format_map(fields) for template in _PHRASES[feature.statistic]]

    def to_dict(self) -> StateDict:
        return {
            "entities": list(self.entity_columns),
            "categories": list(self.category_columns),
            "columns": [encoder.to_dict() for encoder in self.encoders],
            "transforms": [[*transform[:3], *transform.effects] for transform in self.transforms],
            "windows": list(self.windows),
            "features": list(map(list, self.features)),
            "start_time": self.start_time,
            "custom_windows": self.has_custom_windows,
        }

    @classmethod
    def from_dict(cls, state: StateDict) -> HistorySpec:
        """Raise one of `DESERIALIZATION_ERRORS` if `to_dict` cannot have returned `state`."""
        from gpu_sampling.preprocessing.encoders.registry import ENCODERS_BY_TYPE

        spec = cls(
            tuple(state["entities"]),
            tuple(state["categories"]),
            tuple(ENCODERS_BY_TYPE[column["kind"]].from_dict(column) for column in state["columns"]),
            tuple(ValueTransform(float(t[0]), float(t[1]), t[2], tuple(t[3:])) for t in state["transforms"]),
            tuple(map(float, state["windows"])),
            tuple(HistoryFeature(*feature) for feature in state["features"]),
            float(state["start_time"]),
            bool(state["custom_windows"]),
        )
        names = {name for feature in spec.features for name in (feature.entity, feature.column)}
        if not (spec.output_names and spec.windows[0] > 0 and names <= {"", *spec.input_names}):
            raise ValueError("expected positive history windows, and features of the stored columns")
        return spec
