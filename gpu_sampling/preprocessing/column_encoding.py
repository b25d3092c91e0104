"""The fitted encoding of a table's columns, which is stored with the detector.

The encoders need Arrow, so they are imported only when there is a table to encode.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from gpu_sampling.backends.types import Array
from gpu_sampling.io.options import MAX_COLUMNS, ReadOption, check_width, to_name_tuple
from gpu_sampling.preprocessing.embedding_model import EmbeddingModel, ModelName
from gpu_sampling.preprocessing.encoders.base import ColumnEncoder, ExcludedColumn
from gpu_sampling.preprocessing.history.encoder import HistoryEncoder, HistoryReader
from gpu_sampling.preprocessing.history.spec import HistorySpec
from gpu_sampling.utils.errors import InputError, Option
from gpu_sampling.utils.formatting import format_count, join_items
from gpu_sampling.utils.serialization import DESERIALIZATION_ERRORS, StateDict

HISTORY_KEY_REASON = "used for history only"  # why an entity column, or a time that is a number, is excluded


@dataclass(frozen=True)
class TableEncoding:
    """Maps a table's columns to a feature matrix."""

    columns: tuple[ColumnEncoder, ...]  # one for each column of the table, in order
    n_rows: int
    has_header: bool = True
    missing_tokens: tuple[str, ...] = ()  # additional strings that the user declared as missing values
    history: HistorySpec | None = None  # its features are the last outputs
    # The history features of one table. Only the encoding inside that table's `Source` has them.
    read_history: HistoryReader | None = field(default=None, compare=False)
    unused_model: EmbeddingModel | None = None  # the embedding model, while every text column is excluded

    @classmethod
    def from_column_count(cls, n_columns: int) -> TableEncoding:
        """Return the encoding of an array without names, to which a table is matched by position."""
        from gpu_sampling.preprocessing.encoders.number import NumberEncoder

        return cls(tuple(NumberEncoder(f"column{j + 1}") for j in range(n_columns)), 0, has_header=False)

    @classmethod
    def from_input(cls, X: object, n_columns: int) -> TableEncoding | None:
        """Return the encoding that reads `X` by position, or None if `X` already is a dense array."""
        is_array = hasattr(X, "shape") and not (hasattr(X, "columns") or hasattr(X, "tocsr"))
        return None if is_array else cls.from_column_count(n_columns)

    @cached_property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @cached_property
    def cell_features(self) -> tuple[ColumnEncoder, ...]:
        """The encoders whose outputs depend only on a row's own cells."""
        return tuple(column for column in self.columns if column.width)

    @cached_property
    def features(self) -> tuple[ColumnEncoder, ...]:
        if (spec := self.history) is None:
            return self.cell_features
        return *self.cell_features, HistoryEncoder(spec.time_column, (*spec.output_names,), self.read_history)

    @cached_property
    def embedding_model(self) -> EmbeddingModel | None:
        """The pretrained model of every free-text column, if they have one."""
        return next((model for column in self.columns if (model := getattr(column, "model", None))), None)

    def select_embedding_model(
        self, model: EmbeddingModel | None, name: ModelName | None, device: str
    ) -> TableEncoding:
        """Apply the user's `name` to a job that has `model`. None keeps that, and "" removes it."""
        if name and not any(column.column_type == "text" for column in self.columns):
            problem = " needs a column of free text, and the table has none:\n"
            raise InputError(Option("embedding_model"), problem, self.describe_columns())
        if name:
            model = model.replace_name(name) if model else EmbeddingModel.from_name(name, device)
        encoding = self.replace_embedding_model(model := None if name == "" else model)
        return replace(encoding, unused_model=None if encoding.embedding_model else model)

    def replace_embedding_model(self, model: EmbeddingModel | None) -> TableEncoding:
        from gpu_sampling.preprocessing.encoders.free_text import TextEncoder

        columns = (replace(c, model=model) if isinstance(c, TextEncoder) else c for c in self.columns)
        return replace(self, columns=tuple(columns))

    @cached_property
    def input_names(self) -> list[str]:
        """The table columns from which the features are computed, in the table's order."""
        inputs = {*list_inputs(self.features), *(self.history.input_names if self.history else ())}
        return sorted(inputs, key={name: j for j, name in enumerate(self.names)}.__getitem__)

    @property
    def selected_names(self) -> list[str]:
        """The table columns that would be inputs without history features."""
        keys = [c.name for c in self.columns if c == ExcludedColumn(c.name, HISTORY_KEY_REASON)]
        return [*list_inputs(self.cell_features), *keys]

    @cached_property
    def output_names(self) -> list[str]:
        return [name for column in self.features for name in column.output_names]

    def iter_output_slices(self) -> Iterator[tuple[ColumnEncoder, slice]]:
        """Yield each feature's encoder and its columns in the encoded matrix."""
        start = 0
        for column in self.features:
            yield column, slice(start, start := start + column.width)

    @property
    def output_sources(self) -> list[str]:
        """The name of the input column of each output column."""
        return [column.name for column in self.features for _ in range(column.width)]

    @cached_property
    def indicator_mask(self) -> np.ndarray:
        """Which output columns are derived, such as one-hot columns, and are not input values."""
        return np.array([not column.is_scalar for column in self.features for _ in range(column.width)])

    @property
    def is_passthrough(self) -> bool:
        """Whether features that are stored as numbers are output unchanged."""
        return not (self.missing_tokens or self.history) and all(c.accepts_numbers for c in self.features)

    def find_unseen_rows(self, X: Array, ignored_columns: Container[str] = ()) -> Array:
        """Return a mask of the rows of the encoded, unscaled X with a category that the pool lacked."""
        is_unseen = X[:, :0].any(axis=1)
        for column, outputs in self.iter_output_slices():
            if not column.is_scalar and column.name not in ignored_columns:
                is_unseen |= column.find_unseen_rows(X[:, outputs])
        return is_unseen

    def replace_columns(self, columns: Sequence[ColumnEncoder]) -> TableEncoding:
        """Return a validated encoding in which `columns` replace the encoders with the same names."""
        encoding = replace(self, columns=replace_encoders(self.columns, columns))
        if not encoding.features:
            problem = f"No column can be used as a feature. {encoding.describe_columns().splitlines()[-1]}."
            remedy = ", or name the columns to use with "
            raise InputError(f"{problem} Check ", ReadOption("delimiter"), remedy, Option("features"), ".")
        check_width(len(encoding.output_names), "With its categories as 0/1 columns, the table")
        return encoding

    def describe_columns(self) -> str:
        """Summarise the inferred column types, one line for each."""
        feature_count = len(self.cell_features) + (self.features[-1].width if self.history else 0)
        lines = [f"{format_count(self.n_rows, 'row')}, {format_count(feature_count, 'feature')}"]
        if not self.has_header:
            lines[0] += "; no header"
        sections: dict[str, list[str]] = {}
        for column in sorted(self.cell_features, key=lambda column: (not column.is_scalar, column.heading)):
            sections.setdefault(column.heading, []).append(column.describe_column())
        lines += [f"{heading}: {join_items(items)}" for heading, items in sections.items()]
        if spec := self.history:
            lines.append(f"History: {spec.describe_history()}: {join_items(spec.output_names)}")
        lines.append(f"Gaps: {self._describe_missing()}")
        if excluded := [column.describe_column() for column in self.columns if not column.width]:
            lines.append(f"{ExcludedColumn.heading}: {join_items(excluded, 30)}")
        return "\n".join(lines)

    def _describe_missing(self) -> str:
        counts = [f"{column.name!r} ({column.n_missing:,})" for column in self.features if column.n_missing]
        clauses = [join_items(counts)] if counts else []
        if any(column.n_missing is None for column in self.cell_features):
            clauses.append("not counted in columns stored as numbers, as the table is large")
        return "; ".join(clauses) or "none"

    def anonymize_categories(self) -> TableEncoding:
        columns = tuple(column.anonymize_categories() for column in self.columns)
        return replace(self, columns=columns, unused_model=None)

    def to_dict(self) -> StateDict:
        """The result is JSON-serialisable."""
        return {
            "columns": [column.to_dict() for column in self.columns],
            "n_rows": self.n_rows,
            "named": self.has_header,
            "missing": list(self.missing_tokens),
            **({"history": self.history.to_dict()} if self.history else {}),
            **({"unused_embedding": self.unused_model.to_dict()} if self.unused_model else {}),
        }

    @classmethod
    def from_dict(cls, state: StateDict) -> TableEncoding:
        from gpu_sampling.preprocessing.encoders.registry import ENCODERS_BY_TYPE

        with suppress(*DESERIALIZATION_ERRORS):
            columns = tuple(ENCODERS_BY_TYPE[column["kind"]].from_dict(column) for column in state["columns"])
            missing_tokens = to_name_tuple(state["missing"])
            history = HistorySpec.from_dict(state["history"]) if "history" in state else None
            encoding = cls(columns, int(state["n_rows"]), bool(state["named"]), missing_tokens, history)
            if "unused_embedding" in state:
                encoding = replace(encoding, unused_model=EmbeddingModel.from_dict(state["unused_embedding"]))
            if encoding.input_names and len(set(encoding.names)) == len(columns) <= MAX_COLUMNS:
                return encoding
        raise InputError("The saved column encoding is damaged or of unknown format. Create the file again.")


def replace_encoders(old: Iterable[ColumnEncoder], new: Iterable[ColumnEncoder]) -> tuple[ColumnEncoder, ...]:
    by_name = {column.name: column for column in new}
    columns = [by_name.get(column.name, column) for column in old]
    return tuple(column.resolve_references(columns) for column in columns)


def list_inputs(columns: Iterable[ColumnEncoder]) -> list[str]:
    return list(dict.fromkeys(name for column in columns for name in column.input_names))
