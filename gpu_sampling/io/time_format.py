"""Parsing of dates, times and durations from text cells.

The shape of a cell is its text with every digit replaced by 0. A column has few shapes, so each is compiled
once into linear terms that map digits to fields. Parsing then takes a few array operations per shape.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_sampling.io import arrow
from gpu_sampling.io.arrow import Cells
from gpu_sampling.io.cell_format import CellFormat, strip_cells

MINUTE, HOUR, DAY = 60, 3600, 86_400
# The years 1998 to 2103 as Unix time in seconds, milliseconds, microseconds and nanoseconds.
EPOCH_RANGES = [(9e8 * unit, 4.2e9 * unit) for unit in (1, 1e3, 1e6, 1e9)]

_MICROS_PER_SECOND = 1_000_000  # times are summed in microseconds, which is exact
_MICROS_PER_HOUR = HOUR * _MICROS_PER_SECOND
_MAX_CELL_BYTES = 80
SPREADSHEET_UNIX_EPOCH = 25_569

# English, German, French, Spanish, Italian, Portuguese and Dutch. Any prefix of 3 or more letters matches.
_MONTHS = (
    "january januar jänner janvier enero gennaio janeiro januari",
    "february februar février fevrier febrero febbraio fevereiro februari",
    "march märz maerz mrz mars marzo março maart mrt",
    "april avril abril aprile",
    "may mai mayo maggio maio mei",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august août aout agosto augustus",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember décembre decembre diciembre dicembre dezembro",
)
_MONTH_BY_NAME = {
    name[:end]: month
    for month, names in enumerate(_MONTHS, 1)
    for name in names.split()
    for end in range(3, len(name) + 1)
}
_WEEKDAYS = (
    "monday tuesday wednesday thursday friday saturday sunday montag dienstag mittwoch donnerstag freitag "
    "samstag sonntag lundi mardi mercredi jeudi vendredi samedi dimanche lunes martes miércoles jueves "
    "viernes sábado domingo lunedì martedì mercoledì giovedì venerdì sabato domenica maandag dinsdag "
    "woensdag donderdag vrijdag zaterdag zondag segunda terça quarta quinta sexta"
)
_PARTICLES = "t st nd rd th er at of the de del um uhr à le feira г 年 月 日 火 水 木 金 土 년 월 일"
_WEEKDAY_PREFIXES = {name[:end] for name in _WEEKDAYS.split() for end in range(2, len(name) + 1)}
_IGNORED_WORDS = _WEEKDAY_PREFIXES | set(_PARTICLES.split())
_PERIOD_DAYS = {"q": 91, "w": 7}
_TIME = re.compile(
    r"(?P<meridiem>午前|午後|上午|下午|오전|오후)? ?(?<!0)(?P<hour>00?)"
    r"(?:[:時时시] ?|\.(?=00\.00(?:\.0+)?(?: ?[ap]m)?$)(?<=0[ T_-]00\.))"  # points only after a date
    r"(?P<minute>00|0(?=:0))[分분]?(?:[:. ]?(?P<second>(?:00|(?<=:)0)(?:[.,]0+|:000+| 000\b)?)[秒초]?)?"
    r"(?::(?P<millisecond>00?))?"  # unpadded, as in 23:20:0:7
    r"\s*(?:(?P<meridiem_after>[ap])\.? ?m\b\.?)?\s*(?P<zone>z\b|(?-i:[A-Z]{1,3}T|UTC)\b)?"
    r"\s*(?:(?P<sign>[-+])(?P<zone_hour>00?)(?::?(?P<zone_minute>00))?(?!0))?"
    r"(?: ?\[.*\]| \(.*\)| (?-i:[A-Z]{1,3}T|UTC)\b)?(?: m=[-+][0.]+)?",
    re.IGNORECASE,
)
_COMPACT_DATETIME = re.compile(  # also in file names and EXIF tags
    r"\[?(?P<date>0{8}|0{6}(?= 0{6})|0000[-_:]00[-_:]00)[T_ :-]?(?P<hour>00)"
    r"(?:(?P<separator>[-_.:]?)(?P<minute>00)(?:(?P=separator)(?P<second>00(?:[.,]0+)?))?)?(?P<zone>Z)?"
    r"(?:(?P<sign>[-+])(?P<zone_hour>00):?(?P<zone_minute>00)?)?]?"
)
# What may surround a time in a log without giving a certain date: 03-17, I0317 or 170317.
_PARTIAL_DATE = re.compile(r"[\[ T]*(?:[IWEF]?0000|0{6}|00?[-/.]00?)?[] T-]*")
_NUMERAL = re.compile(r"0+(?:[.,]0+)?")

_UNITS = {
    unit: seconds
    for seconds, units in (
        (7 * DAY, "w wk wks week weeks"),
        (DAY, "d day days"),
        (HOUR, "h hr hrs hour hours"),
        (MINUTE, "m min mins minute minutes"),
        (1, "s sec secs second seconds"),
        (1e-3, "ms msec"),
        (1e-6, "us µs μs"),
        (1e-9, "ns"),
    )
    for unit in units.split()
}
_AMOUNT = re.compile(rf"({_NUMERAL.pattern}) ?([^\W\d]+)")
_DURATION = re.compile(
    rf"-? *(?P<amounts>(?:{_NUMERAL.pattern} ?[^\W\d]+(?:,? (?:and )?)?)*)"
    r"(?:\+?(?:(?P<days>0+)\.)?(?P<hours>0+):(?P<minutes>00)(?::(?P<seconds>00))?(?P<fraction>[.,]0+)?)?"
)


class _Field(IntEnum):
    """A component of a parsed date or time."""

    VALID = 0  # 1 if the shape matches; a duration has only this field and MICROS
    MICROS = 1  # since the start of the hour
    HOUR = 2
    MERIDIEM = 3  # 1 for a.m., 2 for p.m., 0 for a 24-hour time
    UTC_OFFSET = 4  # in minutes
    HAS_OFFSET = 5
    YEAR = 6
    MONTH = 7
    DAY = 8
    EXTRA_DAYS = 9
    RESOLUTION = 10  # 0 if there is no date, 1 for a month or other period, 2 for a day
    AMBIGUITY = 11  # nonzero if DAY, MONTH and YEAR are in written order: 1 if the year is certain, else 2
    IS_NUMBER = 12  # 1 if the cell is a bare number


# (field, byte index, weight): adds the weight times that digit to the field. An index of None stands for 1.
type _Term = tuple[int, int | None, float]


class DateTimes(NamedTuple):
    """Parsed dates and times in local time. NaN where a cell lacks the component."""

    days: np.ndarray  # since 1970
    time_of_day: np.ndarray  # seconds since midnight
    utc_offset: np.ndarray  # seconds ahead of UTC
    resolution: np.ndarray  # see `_Field.RESOLUTION`
    ambiguous: np.ndarray  # see `_Field.AMBIGUITY`
    parsed: np.ndarray
    invalid: np.ndarray  # has digits but does not parse; text such as "pending" is neither parsed nor invalid


def parse_datetimes(cells: Cells, cell_format: CellFormat, order: str = "dmy") -> DateTimes:
    """`order` disambiguates dates such as 01/02/2024."""
    if arrow.is_numeric(cells):
        fields = np.zeros((len(_Field), len(cells)))
        fields[_Field.MICROS] = cell_format.parse_numbers(cells)[0]
        fields[_Field.IS_NUMBER] = has_digits = fields[_Field.MICROS] > 0
    elif pa.types.is_timestamp(arrow.to_arrow(cells).type) or pa.types.is_date(arrow.to_arrow(cells).type):
        return _convert_timestamps(cells)
    else:
        fields, has_digits = _extract_fields(cells, cell_format, _compile_datetime, len(_Field))
    if (numbers := np.flatnonzero(fields[_Field.IS_NUMBER])).size:
        fields[:, numbers] = _convert_numbers_to_fields(fields[_Field.MICROS, numbers])
    return _assemble_datetimes(fields, has_digits, order)


def parse_durations(cells: Cells, cell_format: CellFormat, unit: int) -> tuple[np.ndarray, np.ndarray]:
    """Return seconds, and a mask of the cells that have digits but do not parse. 0:01 is `unit` seconds."""
    if arrow.is_numeric(cells):
        return cell_format.parse_numbers(cells)[0], np.zeros(len(cells), bool)
    if pa.types.is_duration(arrow.to_arrow(cells).type):
        micros = _to_microseconds(arrow.to_arrow(cells).cast(pa.duration("us"), safe=False))
        return micros / _MICROS_PER_SECOND, np.zeros(len(cells), bool)
    compile_shape = partial(_compile_duration, unit_seconds=unit)
    (is_valid, micros), has_digits = _extract_fields(cells, cell_format, compile_shape, 2)
    return np.where(is_valid, micros / _MICROS_PER_SECOND, np.nan), has_digits & (is_valid == 0)


def _to_microseconds(cells: pa.Array) -> np.ndarray:
    return arrow.to_numpy(cells.view(pa.int64())).astype(np.float64)


def _convert_timestamps(cells: pa.Array) -> DateTimes:
    zone = getattr(cells.type, "tz", None)
    if getattr(cells.type, "unit", "") != "us":
        cells = cells.cast(pa.timestamp("us", zone), safe=False)
    local = _to_microseconds(pc.local_timestamp(cells) if zone else cells)
    offset = (local - _to_microseconds(cells)) / _MICROS_PER_SECOND if zone else np.full(len(cells), np.nan)
    days = np.floor(local / (DAY * _MICROS_PER_SECOND))
    is_valid, all_false = ~np.isnan(local), np.zeros(len(cells), bool)
    time_of_day = (local - days * (DAY * _MICROS_PER_SECOND)) / _MICROS_PER_SECOND
    return DateTimes(days, time_of_day, offset, 2 * is_valid, all_false, is_valid, all_false)


def _extract_fields(
    cells: Cells, cell_format: CellFormat, compile_shape: Callable[[str], list[_Term]], n_fields: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the fields, (n_fields, n_cells), and a mask of the cells that have a nonzero digit."""
    text = strip_cells(arrow.fill_null_strings(cells))
    if cell_format.missing_tokens:
        text = cell_format.replace_missing(text, arrow.to_string_scalar(""))
    if len(text) == 1 and len(cell := text.to_pylist()[0]) <= _MAX_CELL_BYTES:  # the same sums, without NumPy
        totals, content, shape = [0.0] * n_fields, cell.encode(), re.sub("[1-9]", "0", cell)
        for field, index, weight in compile_shape(shape):
            totals[field] += weight * (1 if index is None else content[index] - ord("0"))
        return np.array(totals)[:, None], np.array([cell != shape])
    data, offsets = arrow.get_string_buffers(text)
    digits = data - np.uint8(ord("0"))
    digits *= digits <= 9
    original = arrow.from_string_buffers(data, offsets, np.arange(0))
    zeroed = arrow.from_string_buffers(data - digits, offsets, np.arange(0))
    shapes = zeroed.dictionary_encode()
    codes, fields = arrow.to_numpy(shapes.indices), np.zeros((n_fields, len(text)))
    groups: Sequence[slice | np.ndarray] = [slice(len(codes))]
    if len(shapes.dictionary) > 1:
        groups = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
    for shape, rows in zip(shapes.dictionary.to_pylist(), groups, strict=False):
        starts, sums = offsets[rows].astype(np.intp), dict[int, np.ndarray | float]()
        for field, index, weight in compile_shape(shape) if len(shape) <= _MAX_CELL_BYTES else ():
            digit = 1 if index is None else digits[index:].take(starts)
            sums[field] = sums.get(field, 0.0) + weight * digit
        for field, total in sums.items():
            fields[field, rows] = total
    return fields, arrow.to_numpy(pc.not_equal(original, zeroed))


def _compile_numeral(field: int, shape: str, span: tuple[int, int], weight: float = 1) -> Iterator[_Term]:
    """Yield the terms of the numeral at `span` of `shape`, if any. A non-digit is its decimal mark."""
    numeral, start = shape[slice(*span)], len(shape[: span[0]].encode())
    power = len(numeral) - len(numeral.lstrip("0"))
    for index in (index for index, character in enumerate(numeral) if character == "0"):
        power -= 1
        yield field, start + index, weight * 10.0**power if power >= 0 else weight / 10.0**-power


@lru_cache(1 << 12)
def _compile_datetime(shape: str) -> list[_Term]:
    if _NUMERAL.fullmatch(shape):
        return [(_Field.IS_NUMBER, None, 1), *_compile_numeral(_Field.MICROS, shape, (0, len(shape)))]
    remainder, terms = shape, list[_Term]([(_Field.VALID, None, 1)])
    time = _COMPACT_DATETIME.fullmatch(shape) or _TIME.search(shape)
    if time:
        terms += _compile_time(time)
        start = time.start() if time.re is _TIME else time.end("date")
        remainder = shape[:start] + " " * (time.end() - start) + shape[time.end() :]
    date = [] if time and _PARTIAL_DATE.fullmatch(remainder) else _compile_date(shape, remainder)
    return [] if date is None else terms + date


def _compile_time(time: re.Match[str]) -> Iterator[_Term]:
    shape, groups = time.string, time.groupdict()
    yield from _compile_numeral(_Field.HOUR, shape, time.span("hour"))
    yield from _compile_numeral(_Field.MICROS, shape, time.span("minute"), MINUTE * _MICROS_PER_SECOND)
    yield from _compile_numeral(_Field.MICROS, shape, time.span("second"), _MICROS_PER_SECOND)
    if groups.get("millisecond"):
        yield from _compile_numeral(_Field.MICROS, shape, time.span("millisecond"), 1000)
    if meridiem := groups.get("meridiem") or groups.get("meridiem_after"):
        yield _Field.MERIDIEM, None, 2 if meridiem.lower() in ("p", "午後", "下午", "오후") else 1
    if groups.get("sign") or (groups["zone"] or "").upper() in ("Z", "UTC", "GMT"):
        yield _Field.HAS_OFFSET, None, 1
    if groups.get("sign"):
        sign = -1 if groups["sign"] == "-" else 1
        yield from _compile_numeral(_Field.UTC_OFFSET, shape, time.span("zone_hour"), 60 * sign)
        yield from _compile_numeral(_Field.UTC_OFFSET, shape, time.span("zone_minute"), sign)


def _compile_date(shape: str, remainder: str) -> list[_Term] | None:
    """`remainder` is `shape` with the time replaced by spaces. Return None if it is not a date."""
    words = re.findall(r"[^\W\d_]+", remainder.lower())
    words = [word for word in words if word in _MONTH_BY_NAME or word not in _IGNORED_WORDS]
    spans = [number.span() for number in re.finditer("0+", remainder)]
    if len(spans) == 1 and spans[0][1] - (start := spans[0][0]) == 8 and not words:
        spans = [(start, start + 4), (start + 4, start + 6), (start + 6, start + 8)]
    # A letter for each numeral: "y" for four digits, "n" for one or two.
    sizes = "".join({1: "n", 2: "n", 4: "y"}.get(stop - start, "?") for start, stop in spans)
    field_by_size = {"y": _Field.YEAR, "n": _Field.DAY}
    constants: dict[int, float] = {_Field.RESOLUTION: 2}
    if words and all(word in _MONTH_BY_NAME for word in words):
        constants[_Field.MONTH] = _MONTH_BY_NAME[words[-1]]  # the first of two is a weekday, such as "mar"
        if sizes == "n":  # Jan-24 lacks either its year or its day
            return []
        if sizes == "y":
            constants |= {_Field.RESOLUTION: 1, _Field.DAY: 1}
        elif sizes not in ("ny", "yn", "nn"):
            return None
        fields = [_Field.DAY, _Field.YEAR] if sizes == "nn" else [field_by_size[size] for size in sizes]
    elif sizes in ("ny", "yn") and len(words) == 1 and (days := _PERIOD_DAYS.get(words[0])):
        constants = {_Field.RESOLUTION: 1, _Field.MONTH: 1, _Field.DAY: 1, _Field.EXTRA_DAYS: -days}
        terms = [*_compile_numeral(_Field.YEAR, shape, spans[sizes.index("y")])]
        terms += _compile_numeral(_Field.EXTRA_DAYS, shape, spans[sizes.index("n")], days)
        return terms + [(field, None, value) for field, value in constants.items()]
    elif words or re.search(r"[^\w\s,./:()\[\]-]|0,0", remainder):
        return None
    elif sizes in ("ny", "yn") and re.search("[-/年년]", remainder):
        constants = {_Field.RESOLUTION: 1, _Field.DAY: 1}
        fields = [_Field.YEAR if size == "y" else _Field.MONTH for size in sizes]
    elif sizes == "ynn" or (sizes == "nnn" and re.search("[年년]", remainder)):
        fields = [_Field.YEAR, _Field.MONTH, _Field.DAY]
    elif sizes in ("nny", "nnn") and re.search("[-/.]", remainder):
        constants[_Field.AMBIGUITY] = 2 if sizes == "nnn" else 1
        fields = [_Field.DAY, _Field.MONTH, _Field.YEAR]
    else:
        return None
    if "y" in sizes and constants[_Field.RESOLUTION] == 2:  # or the year 0001 would be taken for 2001
        constants |= {_Field.YEAR: 400, _Field.EXTRA_DAYS: -146_097}  # the Gregorian calendar's period
    pairs = zip(fields, spans, strict=True)
    terms = [term for field, span in pairs for term in _compile_numeral(field, shape, span)]
    return terms + [(field, None, value) for field, value in constants.items()]


def _convert_numbers_to_fields(values: np.ndarray) -> np.ndarray:
    """Interpret each value by its magnitude: Unix time, a spreadsheet's serial day, or packed digits."""
    fields = np.zeros((len(_Field), len(values)))
    fields[_Field.RESOLUTION] = 2
    years = (values % 1 * 10_000).round(6)
    is_month_year = (values >= 1) & (values < 13)  # 01.2024
    is_month_year &= (years % 1 == 0) & (years >= 1970) & (years < 2100)
    values = np.where(is_month_year, 100 * years + values // 1, values)
    ranges = ((low, high, 9e8 * _MICROS_PER_SECOND / low) for low, high in EPOCH_RANGES)
    counts = [((low <= values) & (values <= high), values * scale) for low, high, scale in ranges]
    serial_micros = ((values - SPREADSHEET_UNIX_EPOCH) * DAY).round(3) * _MICROS_PER_SECOND
    counts.append(((values > 366) & (values < 100_000), serial_micros))
    for rows, micros in counts:
        fields[_Field.VALID, rows] = fields[_Field.MONTH, rows] = fields[_Field.DAY, rows] = 1
        fields[_Field.YEAR, rows] = 1970
        fields[_Field.EXTRA_DAYS, rows], remainder = np.divmod(micros[rows].round(), DAY * _MICROS_PER_SECOND)
        fields[_Field.HOUR, rows], fields[_Field.MICROS, rows] = np.divmod(remainder, _MICROS_PER_HOUR)
    for n_digits in (6, 8, 12, 14):  # 202401 to 20240128101500
        years = values // 10 ** (n_digits - 4)
        is_plausible_year = ((years >= 1900) & (years < 2200)) | (years == 9999)
        rows = is_plausible_year & ((values % 1 == 0) | (n_digits == 14)) & (fields[_Field.VALID] == 0)
        pairs = values[rows] * 10 ** (14 - n_digits) // 100.0 ** np.arange(4, -1, -1)[:, None] % 100
        month, day, hour, minute, second = pairs
        fields[_Field.VALID, rows] = second < MINUTE
        fields[_Field.RESOLUTION, rows] = 2 if n_digits > 6 else 1
        fields[_Field.YEAR : _Field.DAY + 1, rows] = years[rows], month, day + (n_digits == 6)
        fields[_Field.HOUR, rows] = hour
        fields[_Field.MICROS, rows] = (minute * MINUTE + second) * _MICROS_PER_SECOND
    return fields


@lru_cache(32)
def list_month_starts(start: int, stop: int) -> np.ndarray:
    """Return each month's first day. Months and days count from 1970-01-01."""
    return np.arange(start, stop).astype("datetime64[M]").astype("datetime64[D]").astype(np.float64)


def _assemble_datetimes(fields: np.ndarray, has_digits: np.ndarray, order: str) -> DateTimes:
    is_valid, micros, hour, meridiem, offset, has_offset = fields[: _Field.YEAR]
    year, month, day, extra_days, resolution, ambiguity, _ = fields[_Field.YEAR :]
    if order != "dmy" and ambiguity.any():
        reordered = dict(zip(order, (day, month, year), strict=True))
        year = np.where(ambiguity, reordered["y"], year)
        month = np.where(ambiguity, reordered["m"], month)
        day = np.where(ambiguity, reordered["d"], day)
    year = np.where(year < 100, year + np.where(year < 69, 2000, 1900), year)  # the POSIX rule
    months = ((year - 1970) * 12 + month - 1).astype(np.int64)
    earliest, latest = months.min(initial=0), months.max(initial=0)
    starts = list_month_starts(earliest, latest + 2)
    month_start, n_days = starts.take(months := months - earliest), (starts[1:] - starts[:-1]).take(months)
    is_date = (month >= 1) & (month <= 12) & (day >= 1) & (day <= n_days)
    is_date &= (resolution == 2) | ((year >= 1900) & (year < 2200))
    hour = np.where(meridiem, hour % 12 + 12 * (meridiem - 1), hour) if meridiem.any() else hour
    time = hour * HOUR + micros / _MICROS_PER_SECOND
    is_valid = (is_valid > 0) & (is_date | (resolution == 0)) & (time <= DAY) & (micros <= _MICROS_PER_HOUR)
    return DateTimes(
        np.where(is_valid & (resolution > 0), month_start + day - 1 + extra_days, np.nan),
        np.where(is_valid, time, np.nan),
        np.where(has_offset, offset * MINUTE, np.nan),
        resolution * is_valid,
        ambiguity * has_digits,
        is_valid,
        has_digits & ~is_valid,
    )


@lru_cache(1 << 12)
def _compile_duration(shape: str, unit_seconds: int) -> list[_Term]:
    sign = -_MICROS_PER_SECOND if shape.startswith("-") else _MICROS_PER_SECOND
    terms: list[_Term] = [(_Field.VALID, None, 1)]
    if _NUMERAL.fullmatch(shape, sign < 0):
        return terms + list(_compile_numeral(_Field.MICROS, shape, (int(sign < 0), len(shape)), sign))
    text = shape
    if re.fullmatch(r"-?P(0+[WD])*(T([0.,]+[HMS])+)?", shape):  # ISO 8601
        text = re.sub("[PT]", " ", shape).lower()  # spaces preserve the index of each digit
    match = _DURATION.fullmatch(text)
    if not match or "0" not in shape:
        return []
    for amount in _AMOUNT.finditer(text, *match.span("amounts")):
        unit = _UNITS.get(amount[2] if len(amount[2]) == 1 else amount[2].lower())  # 12D may be a seat number
        if unit is None:
            return []
        terms += _compile_numeral(_Field.MICROS, shape, amount.span(1), sign * unit)
    # In "-1 days +23:00:00" the minus sign applies to the days only.
    sign = _MICROS_PER_SECOND if match["amounts"] else sign
    step = MINUTE if match["seconds"] else 1 if match["fraction"] else unit_seconds
    weights = {"days": DAY, "hours": 60 * step, "minutes": step, "seconds": 1, "fraction": 1}
    for part, seconds in weights.items():
        terms += _compile_numeral(_Field.MICROS, shape, match.span(part), sign * seconds)
    return terms
