"""Parsing of numbers, missing values and categories from text cells."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_sampling.io import arrow
from gpu_sampling.io.arrow import Cells
from gpu_sampling.io.options import ReadOption, ReadOptions
from gpu_sampling.utils.errors import InputError

_SPREADSHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!")
MISSING_TOKENS = ("", "?", "na", "n/a", "n.a.", "nan", "null", "<na>", "\\n", *_SPREADSHEET_ERRORS)
# Missing values in a numeric column only. Elsewhere they may be categories.
NUMERIC_MISSING_TOKENS = ("-", "--", "–", "—", ".", "none", "missing", "-nan(ind)")

_CURRENCY_CODES = (
    "AED ARS AUD BDT BGN BRL CAD CHF CLP CNY COP CZK DKK EGP EUR GBP GHS HKD HUF IDR ILS INR ISK JPY KES KRW "
    "KWD KZT LKR MAD MXN MYR NGN NOK NZD PEN PHP PKR PLN QAR RMB RON RSD RUB SAR SEK SGD THB TRY TWD UAH USD "
    "VND ZAR BHD DZD ETB IQD IRR JOD NPR OMR TND TZS UGX UYU XAF XOF Rs kr Kr Fr SFr zł K(?:č|c\u030c) Ft "
    "lei Lei kn KSh Ksh Tk TL руб грн лв"
)
_CURRENCY_WORD = rf"(?:{'|'.join(_CURRENCY_CODES.split())})\.?"
_CURRENCY_SIGN = "(?:[A-Z]{0,3}[$¢-¥֏؋৳฿៛₠-⃀﷼＄￠￡￥￦円元]|S/\\.?|Rp\\.?|Rs\\.)"
CURRENCY = f"(?:{_CURRENCY_SIGN}|{_CURRENCY_WORD})"
_CURRENCY = re.compile(CURRENCY)

# The digits of a number, with either decimal mark and any digit grouping.
_DIGITS = (
    r"\d+(?:[.,]\d*)?|[.,]\d+|\d{1,3}(?:,\d\d)*(?:(?:[,'’\s]\d{3})+(?:\.\d*)?|(?:[.'’\s]\d{3})+(?:,\d*)?)"
)
_NOT_IP_ADDRESS = r"(?!(?:\d{3}\.){3}\d{3}$)"  # 192.168.100.200
# CAD12 may be a product code and RM 101 a room, so R (rand) and RM (ringgit) require cents.
_WITH_CENTS = r"\d[\d\s.,]*[.,]\d\d\)?$"
_PREFIX = rf"(?-i:{_CURRENCY_SIGN}|{_CURRENCY_WORD}(?=\s|\d+[.,]\d)|RM?(?=\s?{_WITH_CENTS}))\s*"
_SUFFIX = rf"\s*(?-i:{CURRENCY})"
NUMERAL = rf"{_NOT_IP_ADDRESS}[-+−(]?(?:{_PREFIX})?[-−(]?(?:{_DIGITS})(?:[eE][-+]?\d+)?"
NUMBER_PATTERN = re.compile(
    r"-?\d+(?:\.\d+)?|"  # fast path
    rf"{NUMERAL}(?:\s?[-%)]|(?:\)|-)?{_SUFFIX}\)?)?|{_PREFIX}[-–]|[-–]{_SUFFIX}|"
    r"[-+]?inf(?:inity)?|true|false",
    re.IGNORECASE,
)

# The start of text that a spreadsheet would run as a formula. The CSV writer prefixes an apostrophe.
FORMULA_START = r"[\pZ\p{Cc}\x{200B}-\x{200F}\x{2060}\x{FEFF}]*[=+\-@＝＋－＠\t\r]"

_MAX_JOINED_ROWS, _MAX_LISTED_CELLS = 1 << 12, 128
_NO_INDICES = np.empty(0, dtype=np.intp)
_CURRENCY_REWRITES = (
    (rf"^([-+(]?) *(?:{_CURRENCY_SIGN}|{_CURRENCY_WORD} |{_CURRENCY_WORD}(\d+[.,]\d)) *", r"\1\2"),
    (rf"^([-+(]?)RM? ?({_WITH_CENTS})", r"\1\2"),
    (rf"([\d)-]) *{CURRENCY}(\)?)$", r"\1\2"),
    (r"^-$", "0"),  # zero in accounting format
    (r"(\d)[.,]--?$", r"\1"),  # no cents
)
_REWRITES = ((r" ?%(\)?)$", r"\1"), (r"^\((.+)\)$|^(.+)-$", r"-\1\2"), ("^true$", "1"), ("^false$", "0"))
_UNIT_REWRITES = ((r"(\d) ?(?:[^\d.,][^\d]*|[^\d.,]*m\^?[23](?:/\pL+)?)$", r"\1"),)
# With no other evidence for the decimal mark, $14,861 has a thousands separator.
_GROUPED_AMOUNT = r"(?:^|[^R])(?:[$£¥₹]|USD|GBP|AUD|JPY|INR|CNY) ?\d{1,3},\d{3}|,\d{3} ?(?:USD|GBP)\b"
_LARGE_FLOAT = re.compile(r"-?\d(\.\d+)?e\+1[0-4]")
_REWRITTEN = re.compile(r"""['"]|-?\d+[.,]0+$|.*e\+""")  # covers the rewrites of `normalize_categories`
_PLAIN_NUMERAL = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_POINT_NUMERALS = re.compile(r"(?:-?+[0-9]*+(?:\.[0-9]++)?+\n)*+")
_DECIMAL_POINT = re.compile(r"\.(?!\d{3}\n)")
_AMBIGUOUS_NUMERAL = re.compile(r"(?<![\d.,])[1-9]\d{0,2}[.,]\d{3}(?![\d.,e])", re.IGNORECASE)


class NumberFormat(NamedTuple):
    """The number format of one column, in addition to the `CellFormat` of its file."""

    lenient: bool = False  # units are dropped, and non-numeric text is missing
    decimal: str = ""  # for amounts with a currency or unit that are ambiguous, such as $1,335
    percent_as_points: bool = False  # parse 23% as 23 instead of 0.23


@dataclass(frozen=True)
class FittedReadOptions(ReadOptions):
    """The options for a table that is read with a fitted encoding."""

    pool_decimal: str = ""  # applies to a file whose own numbers are ambiguous

    def to_json(self) -> dict[str, Any]:
        """`pool_decimal` is omitted, so that a job finds the files that it parsed before it was fitted."""
        return ReadOptions(**{k: v for k, v in vars(self).items() if k != "pool_decimal"}).to_json()


@dataclass(frozen=True)
class CellFormat:
    """The format of numbers and missing values in one file."""

    decimal: str = "."
    is_decimal_known: bool = False  # if true, the other mark is a thousands separator
    missing_tokens: tuple[str, ...] = ()

    @classmethod
    def from_options(cls, options: ReadOptions) -> CellFormat:
        return cls(options.decimal or ".", options.decimal is not None, options.missing)

    def parse_numbers(
        self, cells: Cells, number_format: NumberFormat | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the values (NaN if missing or non-numeric) and the indices of the non-numeric cells.

        Without `number_format`, cells whose value depends on it count as non-numeric.
        """
        if isinstance(cells, np.ndarray) or arrow.is_numeric_type(cells.type) or not len(cells):
            values, invalid = arrow.to_numpy(cells), _NO_INDICES
        elif arrow.is_list_type(cells.type) and arrow.is_numeric_type(cells.type.value_type):
            # Vectors are too long to cast to strings.
            values, invalid = np.full(len(cells), np.nan), np.flatnonzero(arrow.to_numpy(pc.is_valid(cells)))
        else:
            values, invalid = self._parse_strings(arrow.cast_to_string(cells), number_format)
        if self.missing_tokens and self._missing_numbers:
            values = np.where(np.isin(values, self._missing_numbers), np.nan, values)
        return values, invalid

    def parse_columns(self, columns: Sequence[pa.Array]) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        """Apply `parse_numbers` to each of `columns`, which have equal lengths. Short ones share one call."""
        if columns and 0 < len(columns[0]) <= _MAX_JOINED_ROWS and {c.type for c in columns} == {pa.string()}:
            joined = pa.concat_arrays(columns)
            # One formatted number would send all the columns through the slow path.
            if not arrow.has_other_bytes(joined, b"0123456789+-eENAna" + self.decimal.encode()):
                values, invalid = self.parse_numbers(joined)
                if not len(invalid):
                    return ((column, invalid) for column in values.reshape(len(columns), -1))
        return map(self.parse_numbers, columns)

    def parse_categories(self, cells: Cells) -> tuple[pa.Array, np.ndarray]:
        """Dictionary-encode `cells`. Return the normalized categories ("" if missing) and the codes."""
        encoded = arrow.fill_null_strings(cells).dictionary_encode()
        categories = normalize_categories(encoded.dictionary)
        return self.replace_missing(categories, arrow.to_string_scalar("")), arrow.to_numpy(encoded.indices)

    def list_categories(self, cells: Cells) -> tuple[list[str], np.ndarray]:
        """Like `parse_categories`. A few cells in normal form skip Arrow, whose checks take 0.3 ms."""
        if len(cells) <= _MAX_LISTED_CELLS:
            is_integer = isinstance(cells, np.ndarray) and cells.dtype.kind in "iu"
            values = map(str, cells.tolist()) if is_integer else arrow.cast_to_string(cells).to_pylist()
            texts = [(value or "").strip(" ") for value in values]
            if all(
                t.isprintable() and unicodedata.is_normalized("NFC", t) and not _REWRITTEN.match(t)
                for t in texts
            ):
                return ["" if t.lower() in self._missing_texts else t for t in texts], np.arange(len(texts))
        categories, indices = self.parse_categories(cells)
        return categories.to_pylist(), indices

    @cached_property
    def _missing_texts(self) -> list[str]:
        return [token.strip().lower() for token in (*MISSING_TOKENS, *self.missing_tokens)]

    @cached_property
    def _missing_numbers(self) -> list[float]:
        """Numeric sentinels for a missing value, such as -999. They match in any format or data type."""
        numerals = filter(re.compile(r"-?\d+([.,]\d+)?").fullmatch, self.missing_tokens)
        return [float(numeral.replace(",", ".")) for numeral in numerals]

    def replace_missing(self, cells: pa.Array, fill: pa.Scalar, extra_tokens: Iterable[str] = ()) -> pa.Array:
        value_set = arrow.to_string_array([*self._missing_texts, *extra_tokens])
        return pc.if_else(pc.is_in(pc.utf8_lower(cells), value_set=value_set), fill, cells)

    def _parse_strings(
        self, cells: pa.Array, number_format: NumberFormat | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Cast the cells that end in a digit with Arrow. Parse the others once per distinct string."""
        if len(cells) == 1 and self.decimal == "." and _PLAIN_NUMERAL.fullmatch(cells.to_pylist()[0] or ""):
            return np.array(cells.to_pylist(), np.float64), _NO_INDICES
        for trimmed in (False, True):
            cells = strip_cells(cells) if trimmed else cells
            irregular = _find_irregular_cells(cells)
            if len(irregular) > len(cells) / 2 and not trimmed:
                continue
            with suppress(pa.ArrowInvalid):
                values = self._cast_to_float(cells, irregular)
                if not len(irregular):
                    return values, _NO_INDICES
                stripped = strip_cells(cells.take(arrow.to_arrow(irregular)))
                values[irregular], invalid = self._parse_irregular(stripped, number_format)
                return values, irregular[invalid]
        return self._parse_irregular(cells, number_format)

    def _cast_to_float(self, cells: pa.Array, skipped: np.ndarray) -> np.ndarray:
        """The caller fills in the values at the indices `skipped`."""
        data, offsets = arrow.get_string_buffers(cells)
        if self.decimal == ",":  # swap the marks, whose codes differ in one bit; a point then fails the cast
            data = data[: offsets[-1]]
            data = data ^ (((data | 2) == ord(".")).view(np.uint8) << 1)
        values = arrow.from_string_buffers(data, offsets, skipped).cast(pa.float64())
        return np.frombuffer(values.buffers()[1], np.float64, len(values))

    def _parse_irregular(
        self, cells: pa.Array, number_format: NumberFormat | None
    ) -> tuple[np.ndarray, np.ndarray]:
        encoded = cells.fill_null(arrow.to_string_scalar("")).dictionary_encode()
        nan = arrow.to_string_scalar("nan")
        strings = self.replace_missing(encoded.dictionary, nan, NUMERIC_MISSING_TOKENS)
        if not pc.all(pc.equal(strings, nan)).as_py():
            strings = self._normalize_numerals(strings, number_format)
        is_invalid, codes = arrow.to_numpy(strings.is_null()), arrow.to_numpy(encoded.indices)
        values = arrow.to_numpy(strings.cast(pa.float64()))[codes]
        return values, np.flatnonzero(is_invalid[codes])

    def _normalize_numerals(self, cells: pa.Array, number_format: NumberFormat | None) -> pa.Array:
        """Rewrite `cells` as numerals with a decimal point and no symbols. Null if non-numeric."""
        is_grouped = pc.match_substring_regex(cells, _GROUPED_AMOUNT)
        cells, is_amount, is_percent = _strip_symbols(cells, bool(number_format and number_format.lenient))
        null = pa.nulls(1, pa.string())[0]
        numerals = _convert_decimal_mark(cells, self.decimal, self.is_decimal_known)
        if number_format is None:
            return pc.if_else(is_percent, null, numerals)
        # An amount uses the decimal mark of its locale, which may differ from that of the file.
        if is_amount.true_count or number_format.lenient:
            point, comma = (_convert_decimal_mark(cells, mark, True) for mark in ".,")
            is_unambiguous = pc.xor(point.is_valid(), comma.is_valid())
            unambiguous = pc.if_else(is_unambiguous, pc.coalesce(point, comma), null)
            amounts = pc.coalesce(unambiguous, {".": point, ",": comma}.get(number_format.decimal, numerals))
            amounts = pc.coalesce(amounts, pc.if_else(is_grouped, point, null))
            numerals = amounts if number_format.lenient else pc.if_else(is_amount, amounts, numerals)
            if number_format.lenient:  # only numbers with an ambiguous decimal mark stay null
                is_number = pc.coalesce(point, comma).is_valid()
                numerals = pc.if_else(is_number, numerals, arrow.to_string_scalar("nan"))
        if number_format.percent_as_points or not is_percent.true_count:
            return numerals
        fractions = arrow.to_arrow(arrow.to_numpy(numerals.cast(pa.float64())) / 100).cast(pa.string())
        return pc.if_else(is_percent, pc.coalesce(fractions, numerals), numerals)


def _strip_symbols(cells: pa.Array, drop_units: bool) -> tuple[pa.Array, pa.Array, pa.Array]:
    """Return the numerals without symbols, and masks of those that had a currency or a percent sign."""
    normalized = pc.replace_substring_regex(pc.utf8_normalize(cells, "NFKD"), "[−–]", "-")
    cells = _apply_rewrites(normalized, _CURRENCY_REWRITES)
    is_amount, is_percent = pc.not_equal(cells, normalized), pc.match_substring(cells, "%")
    rewrites = _REWRITES + _UNIT_REWRITES if drop_units else _REWRITES
    return _apply_rewrites(pc.utf8_lower(cells), rewrites), is_amount, is_percent


def _apply_rewrites(cells: pa.Array, rewrites: Iterable[tuple[str, str]]) -> pa.Array:
    for pattern, replacement in rewrites:
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells


def _convert_decimal_mark(cells: pa.Array, decimal: str, allow_grouping: bool) -> pa.Array:
    """Convert to a decimal point and remove digit grouping. Null if not a number with the mark `decimal`."""
    mark, separators = re.escape(decimal), " '’"
    if allow_grouping:
        separators += "." if decimal == "," else ","
    integer = rf"(\d+|[1-9]\d?\d?([{separators}]\d{{2,3}})*[{separators}]\d{{3}})"
    number = rf"^[-+]?(({integer}({mark}\d*)?|{mark}\d+)(e[-+]?\d+)?|inf|infinity|nan)$"
    cells = pc.if_else(pc.match_substring_regex(cells, number), cells, pa.nulls(1, pa.string())[0])
    return pc.replace_substring(pc.replace_substring_regex(cells, f"[{separators}]", ""), ",", ".")


def infer_amount_decimal(cells: pa.Array, drop_units: bool) -> str:
    """Infer the decimal mark of the cells that have a currency or a unit. Return "" if ambiguous."""
    numerals, is_amount, _ = _strip_symbols(cells, drop_units)
    amounts = numerals if drop_units else numerals.filter(is_amount)
    point_errors, comma_errors = (_convert_decimal_mark(amounts, mark, True).null_count for mark in ".,")
    if point_errors == comma_errors:
        return ""
    return "," if point_errors > comma_errors else "."


def normalize_categories(strings: pa.Array) -> pa.Array:
    """Normalize the Unicode form, whitespace, formula escapes and float formatting of categories."""
    if not pc.all(pc.string_is_ascii(strings), min_count=0).as_py():
        # Arrow's own NFC leaves text decomposed in some releases.
        strings = arrow.to_string_array(unicodedata.normalize("NFC", word) for word in strings.to_pylist())
    if arrow.has_any_byte(strings, b"+"):
        # A missing value turns integers into floats, which Arrow formats with an exponent from 1e+10.
        strings = arrow.to_string_array(
            f"{float(text):.15g}" if _LARGE_FLOAT.fullmatch(text) else text for text in strings.to_pylist()
        )
    categories = pc.replace_substring_regex(strip_cells(strings), r"^(-?\d+)[.,]0{1,2}$", r"\1")  # 3.0 is 3
    return pc.replace_substring(categories, "\xa0", " ")


def _find_irregular_cells(cells: pa.Array) -> np.ndarray:
    """Return the indices of the cells that do not end in a digit."""
    data, offsets = arrow.get_string_buffers(cells)
    irregular = offsets[1:] == offsets[:-1]
    if cells.null_count:
        irregular |= arrow.to_numpy(cells.is_null())
    if len(data):
        irregular |= data.take(offsets[1:] - 1, mode="clip") - np.uint8(ord("0")) > 9
    return np.flatnonzero(irregular)


def strip_cells(cells: pa.Array) -> pa.Array:
    """Strip whitespace, formula escapes, and quotes that the CSV parser kept because a space came first."""
    if len(cells) == 1 and (text := cells.to_pylist()[0]) and (text[0] + text[-1]).isalnum():
        return cells
    if arrow.has_any_byte(cells, b"'"):
        cells = pc.replace_substring_regex(cells, f"^'({FORMULA_START})", r"\1")
    cells = pc.utf8_trim_whitespace(cells)
    return pc.replace_substring_regex(cells, '^"(.*)"$', r"\1") if arrow.has_any_byte(cells, b'"') else cells


def detect_format(cells: list[str], delimiter: str, options: ReadOptions, source_name: str) -> CellFormat:
    """Detect the decimal mark of a file from `cells`, a sample of its numeric columns."""
    if options.decimal:
        return CellFormat.from_options(options)
    joined = "\n".join([*cells, ""])
    if _POINT_NUMERALS.fullmatch(joined) and _DECIMAL_POINT.search(joined):  # fast path
        return CellFormat(".", True, options.missing)
    # Currency amounts may use another locale than their file, so they vote only if no other cell does.
    if mark := infer_decimal_mark(cells):
        return CellFormat(mark, True, options.missing)
    sample = _CURRENCY.sub("", "\n".join(filter(NUMBER_PATTERN.fullmatch, cells)))
    ambiguous, default = _AMBIGUOUS_NUMERAL.search(sample), getattr(options, "pool_decimal", "")
    default = default or ("." if re.search(_GROUPED_AMOUNT, joined) else "")
    is_suspect = default == "." and delimiter == ";" and "," in sample  # such a file may have decimal commas
    if mark := _vote_decimal_mark(sample) or (default if ambiguous and not is_suspect else ""):
        return CellFormat(mark, True, options.missing)
    if ambiguous and ("," in sample or delimiter == ";"):
        problem = f"In {source_name}, the number {ambiguous[0]} could have a decimal mark or a thousands "
        problem += "separator. Specify the decimal mark with "
        raise InputError(problem, ReadOption("decimal", "."), " or ", ReadOption("decimal", ","))
    return CellFormat("," if delimiter == ";" else ".", False, options.missing)


def infer_decimal_mark(cells: Iterable[str]) -> str:
    """Infer the decimal mark of the numbers in `cells` that have no currency. Return "" if ambiguous."""
    numerals = "\n".join(filter(NUMBER_PATTERN.fullmatch, cells))
    if re.search(r"[^\d.,\ne+-]", numerals):
        numerals = "\n".join(filterfalse(_CURRENCY.search, numerals.split("\n")))
    return _vote_decimal_mark(numerals)


def _vote_decimal_mark(numerals: str) -> str:
    """Each unambiguous line votes for its last mark, unless that repeats. Return "" if there is no vote."""
    numerals = _AMBIGUOUS_NUMERAL.sub("", numerals)
    if "," not in numerals and "." not in numerals:
        return ""
    repeated = {
        mark: len(re.findall(rf"\{mark}\d+\{mark}\d+[^.,\n]*$", numerals, re.MULTILINE)) for mark in ".,"
    }
    if "," not in numerals and not repeated["."]:  # fast path
        return "."
    last = {mark: len(re.findall(rf"\{mark}[^.,\n]*$", numerals, re.MULTILINE)) for mark in ".,"}
    point_votes = last["."] - repeated["."] + repeated[","]
    return "." if 2 * point_votes >= last["."] + last[","] else ","
