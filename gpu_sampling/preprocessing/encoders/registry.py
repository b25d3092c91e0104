"""The column types, in the order in which inference tries them."""

from gpu_sampling.preprocessing.encoders import excluded
from gpu_sampling.preprocessing.encoders.base import ColumnEncoder, ExcludedColumn
from gpu_sampling.preprocessing.encoders.category import CategoryEncoder
from gpu_sampling.preprocessing.encoders.duration import DurationEncoder
from gpu_sampling.preprocessing.encoders.embedding import EmbeddingEncoder
from gpu_sampling.preprocessing.encoders.free_text import TextEncoder
from gpu_sampling.preprocessing.encoders.number import NumberEncoder
from gpu_sampling.preprocessing.encoders.sparse_matrix import SparseMatrixEncoder
from gpu_sampling.preprocessing.encoders.timestamp import TimestampEncoder

ENCODER_TYPES: tuple[type[ColumnEncoder], ...] = (
    excluded.EmptyColumn,
    EmbeddingEncoder,
    DurationEncoder,
    TimestampEncoder,
    excluded.UnsupportedColumn,
    excluded.LabelColumn,
    excluded.RowNumberColumn,
    NumberEncoder,
    TextEncoder,
    excluded.IdentifierColumn,
    CategoryEncoder,
)

# `ExcludedColumn` comes after its subclasses, which have the same `column_type`.
_STORED_TYPES: list[type[ColumnEncoder]] = [*ENCODER_TYPES, ExcludedColumn, SparseMatrixEncoder]
ENCODERS_BY_TYPE = {encoder_type.column_type: encoder_type for encoder_type in _STORED_TYPES}
