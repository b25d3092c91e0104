"""The user's history settings."""

from collections.abc import Sequence
from typing import NamedTuple


class HistoryRequest(NamedTuple):
    """The history arguments of `Job.choose_columns`. None keeps a setting, and an empty value clears it."""

    entity_columns: Sequence[str] | None = None
    time_column: str | None = None
    windows: str | Sequence[str | float] | None = None

    def __bool__(self) -> bool:
        return any(value is not None for value in self)
