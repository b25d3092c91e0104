"""Dates, times and durations in common formats, compared with pandas' arithmetic."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score

import gpu_sampling as gs
from gpu_sampling.cli import main
from gpu_sampling.preprocessing.inputs import open_input

RNG = np.random.default_rng(0)
START = pd.Timestamp("2024-01-01")
TIMES = pd.Series(START + pd.to_timedelta(RNG.integers(400 * 1440, size=300), "min"))
DURATIONS = pd.Series(pd.to_timedelta(RNG.integers(200_000, size=300), "s"))


def encode_table(pool, **arguments):
    pool = pd.DataFrame({"x": 0.5} | pool) if isinstance(pool, dict) else pool
    opened = open_input(pool, **arguments)
    X = opened.source.take_rows(np.arange(opened.table.n_rows)).dense
    return pd.DataFrame(X, columns=opened.columns.output_names).drop(columns="x")


def assert_cycles_equal(actual, times, name="t", time_of_day=True, weekday=True):
    """Assert that `actual` is the cyclical encoding of `times`, with phase 0 at midnight and on Thursday."""
    phases = {}
    if time_of_day:
        phases["time of day"] = (times - times.dt.normalize()).dt.total_seconds() / 86400
    if weekday:
        phases["day of the week"] = (times.dt.day_of_week - 3) / 7
    expected = {
        f"{name} ({cycle}, {function.__name__})": function(2 * np.pi * phase)
        for cycle, phase in phases.items()
        for function in (np.cos, np.sin)
    }
    pd.testing.assert_frame_equal(actual, pd.DataFrame(expected), atol=1e-6)


DATE_FORMATS = [
    "%Y-%m-%d",
    "%b-%d-%Y",
    "%d. %m. %Y",
    "%Y年%m月%d日",
    "%Y. %m. %d.",
    "%Y%m%d",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d-%b-%y",
    "%d%b%Y",
    "%A, %B %d, %Y",
    "%dth of %B %Y",
    "%d.%m.%y",
    "%m/%d/%y",
    "%y-%m-%d",
    "%Y-%m-%d %H:%M:%S",
    "%Y-%m-%dT%H:%M:%S.%fZ",
    "%Y-%m-%d %H:%M+05:30",
    "%Y%m%d%H%M%S",
    "%Y%m%dT%H%M%SZ",
    "%Y%m%d_%H%M",
    "%m/%d/%Y %I:%M %p",
    "%a, %d %b %Y %H:%M:%S GMT",
    "%a %b %d %H:%M:%S CET %Y",
    "[%d/%b/%Y:%H:%M:%S -0700]",
    "%Y年%m月%d日 %H時%M分",
    "%d-%b-%y %I.%M.%S.000 %p",
    "%d.%m.%Y, %H:%M Uhr",
]


@pytest.mark.parametrize("date_format", DATE_FORMATS)
def test_common_date_formats_are_parsed(date_format, tmp_path):
    frame = pd.DataFrame({"x": 0.5, "t": [time.strftime(date_format) for time in TIMES]})
    frame.to_csv(tmp_path / "pool.csv", index=False)
    for pool in (frame, tmp_path / "pool.csv"):
        assert_cycles_equal(encode_table(pool), TIMES, time_of_day="%M" in date_format)


LOG_TIMES = TIMES + pd.to_timedelta(np.arange(300) * 1003 % 60_000, "ms")
LOG_FORMATS = {  # each with whether it gives a date
    "{t:%Y%m%d}-{t.hour}:{t.minute}:{t.second}:{ms}": True,
    "{t:%Y-%m-%d} {t.hour}:{t.minute}:{t.second}.{ms:03}": True,
    "{t:%Y-%m-%d %H:%M:%S},{ms:03}": True,
    "{t:%Y-%m-%d %H:%M:%S} {ms:03}": True,
    "{t:%Y-%m-%d-%H.%M.%S.%f}": True,
    "{t:%Y-%m-%d %H:%M:%S.%f} +0100 CET m=+0.001": True,
    "{t:%Y%m%d:%H%M%S}.{ms:03}": True,
    "{t:%Y%m%d%H%M%S.%f}Z": True,
    "[{t:%Y%m%d-%H%M%S.%f}]": True,
    "{t:%Y:%m:%d %H:%M:%S.%f}": True,
    "{t:%m-%d %H:%M:%S}.{ms:03}": False,
    "[{t:%m.%d %H:%M:%S.%f}]": False,
    "{t:%m/%d-%H:%M:%S.%f}": False,
    "I{t:%m%d %H:%M:%S.%f}": False,
    "{t:%y%m%d %H%M%S.%f}": False,
}


@pytest.mark.parametrize("template", LOG_FORMATS)
def test_log_timestamps_are_parsed(template):
    cells = [template.format(t=time, ms=time.microsecond // 1000) for time in LOG_TIMES]
    assert_cycles_equal(encode_table({"t": cells}), LOG_TIMES, weekday=LOG_FORMATS[template])


@pytest.mark.parametrize("date", ["0001-01-01", "1500-06-01", "9999-12-31"])
def test_far_dates_keep_their_year(date):
    table = {"start": ["2024-01-01", "2024-02-01"] * 5, "end": [date, "2024-03-01"] * 5}
    actual = encode_table(table)["end (days after start)"]
    assert actual[0] == (np.datetime64(date) - np.datetime64("2024-01-01")).astype(int)


def test_non_english_month_names_and_unpadded_days_are_parsed():
    cells = ["3. März 2024", "28 janvier 2024", "mar, 9 de abril de 2024", "1 okt. 2024", "2024/5/7"]
    dates = pd.to_datetime(pd.Series(["2024-03-03", "2024-01-28", "2024-04-09", "2024-10-01", "2024-05-07"]))
    assert_cycles_equal(encode_table({"t": cells}), dates, time_of_day=False)


def test_temporal_types_and_epoch_numbers_are_parsed(tmp_path):
    seconds = (TIMES - pd.Timestamp(0)).dt.total_seconds().astype(int)
    local = TIMES.dt.tz_localize("Asia/Tokyo")
    for cells in (TIMES, local, seconds, seconds * 1000, seconds * 10**9, seconds / 86400 + 25569):
        assert_cycles_equal(encode_table({"date": cells}), TIMES, "date")
    assert_cycles_equal(encode_table({"t": TIMES.dt.date}), TIMES, time_of_day=False)
    for cells in (TIMES.dt.time, *map(TIMES.dt.strftime, ("%H:%M", "%I:%M %p", "%b %d %H:%M:%S"))):
        assert_cycles_equal(encode_table({"t": cells}), TIMES, weekday=False)
    pd.DataFrame({"x": 0.5, "t": TIMES}).to_excel(tmp_path / "pool.xlsx", index=False)
    assert_cycles_equal(encode_table(tmp_path / "pool.xlsx"), TIMES)


@pytest.mark.parametrize("date_format", ["%m/%Y", "%Y-%m", "%B %Y", "%b-%y", "%Y年%m月", "%Y-W%V", "Q1 %Y"])
def test_month_without_day_is_excluded(date_format):
    frame = pd.DataFrame({"x": 0.5, "t": [time.strftime(date_format) for time in TIMES]})
    assert "Left out: 't' (a date" in open_input(frame).columns.describe_columns()
    with pytest.raises(gs.InputError, match="cannot be a feature"):
        open_input(frame, features=["x", "t"])


@pytest.mark.parametrize(
    "cells",
    [
        ["1.2.10", "2.3.11", "1.10.1"],
        ["10.2.33", "11.4.12"],
        ["January", "May"],
        ["Market 12", "Junction 2024"],
        ["10.1.2.3", "10.1.2.4"],
        ["12D", "3H", "4S"],
        ["2023-24", "2024-25"],
        ["30 days", "60 days", "on receipt"],
        ["5 m", "7 m"],
        ["unknown"] * 9 + ["400", "500"],
    ],
)
def test_values_resembling_dates_or_durations_are_categorical(cells):
    assert open_input(pd.DataFrame({"t": cells * 9})).columns.features[0].column_type == "category"


def test_partially_covered_cycle_is_not_encoded():
    assert list(encode_table({"t": START + DURATIONS})) == ["t (time of day, cos)", "t (time of day, sin)"]
    assert encode_table({"t": START + DURATIONS / 20}).empty


def test_later_date_columns_encode_days_since_first():
    opened = TIMES.dt.tz_localize("UTC")
    closed = (opened + DURATIONS).dt.tz_convert("America/New_York").where(TIMES.index > 0)
    expected = (closed - opened).dt.total_seconds() / 86400
    for later in (closed, closed.astype(str).where(closed.notna(), "still open")):
        actual = encode_table({"opened": opened, "closed": later})
        np.testing.assert_allclose(actual["closed (days after opened)"], expected)
    born = np.resize(["03/1990", "07/1985"], len(TIMES))
    frame = pd.DataFrame({"x": 0.5, "born": born, "opened": opened, "closed": closed})
    columns = open_input(frame).columns
    assert "'closed' (time of day, day of the week, days after 'born')" in columns.describe_columns()
    pd.testing.assert_frame_equal(
        encode_table(frame, columns=columns, ignore="born"), encode_table(frame.drop(columns="born"))
    )


def test_ambiguous_date_order_requires_option(tmp_path, capsys):
    ambiguous = TIMES[TIMES.dt.day <= 12].reset_index(drop=True)
    cells = ambiguous.dt.strftime("%m/%d/%Y")
    path = tmp_path / "pool.csv"
    pd.DataFrame({"x": 0.5, "t": cells}).to_csv(path, index=False)
    assert main(["sample", str(path), "-n", "5"]) == 2
    assert "--date-order mdy" in capsys.readouterr().err
    assert main(["sample", str(path), "-n", "5", "--date-order", "mdy"]) == 0
    assert_cycles_equal(
        encode_table(path, options=gs.ReadOptions(date_order="mdy")), ambiguous, time_of_day=False
    )
    assert_cycles_equal(
        encode_table({"t": cells, "u": "01/28/2024"}).iloc[:, :2], ambiguous, time_of_day=False
    )
    with pytest.raises(gs.InputError, match=r"'28/01/2024' in row 299.*order mdy"):
        encode_table({"t": [*TIMES[1:].dt.strftime("%m/%d/%Y"), "28/01/2024"]})


def test_fitted_encoding_adapts_to_new_date_format():
    columns = open_input(pd.DataFrame({"x": 0.5, "t": TIMES.dt.strftime("%d/%m/%Y")})).columns
    for cells in (TIMES, TIMES.dt.strftime("%m/%d/%Y")):
        assert_cycles_equal(encode_table({"t": cells}, columns=columns), TIMES, time_of_day=False)
    assert_cycles_equal(
        encode_table({"t": ["01/02/2024"]}, columns=columns),
        pd.Series([pd.Timestamp("2024-02-01")]),
        time_of_day=False,
    )


@pytest.mark.parametrize(
    "format_duration",
    [
        lambda duration: duration,
        str,
        lambda duration: str(duration.to_pytimedelta()),
        pd.Timedelta.isoformat,
        lambda duration: f"{duration.total_seconds():.0f} s",
    ],
)
def test_duration_is_encoded_as_seconds(format_duration):
    durations = DURATIONS
    if format_duration is not pd.Timedelta.isoformat:
        durations = pd.concat([DURATIONS, -DURATIONS[:3]])
    np.testing.assert_array_equal(
        encode_table({"t": list(map(format_duration, durations))}).t, durations.dt.total_seconds()
    )


@pytest.mark.parametrize(
    "seconds",
    [
        {"1h 30m": 5400, "2m5.5s": 125.5, "250 ms": 0.25, "3 Days": 259_200, "1 hour and 2 minutes": 3720},
        {"00:03:25": 205, "00:00:01.5": 1.5, "-0:10:00": -600, "1.02:00:00": 93_600},
        {"59:30": 3570, "1:02:03": 3723},
        {"26:30": 95_400, "8:00": 28_800},
        {"PT90S": 90, "P1W": 604_800},
    ],
)
def test_informal_duration_formats_are_parsed(seconds):
    assert encode_table({"t": list(seconds)}).t.tolist() == list(seconds.values())


def make_claims(start, seed):
    """Positive claims are reported within a day, or during the night."""
    rng, n_rows = np.random.default_rng(seed), 6000
    days = pd.Timestamp(start) + pd.to_timedelta(rng.integers(28, size=n_rows), "D")
    hours = rng.normal(13, 2.5, n_rows)
    is_prompt = rng.random(n_rows) < 0.01
    is_night = rng.random(n_rows) < 0.01
    reported = days + pd.to_timedelta(np.where(is_night, rng.uniform(1, 3, n_rows), hours), "h").round("s")
    began = days - pd.to_timedelta(np.where(is_prompt, 1, rng.integers(100, 300, n_rows)), "D")
    frame = pd.DataFrame({"began": began, "reported": reported, "amount": rng.normal(size=n_rows)})
    return frame, is_prompt | is_night


def test_job_learns_from_dates_and_later_rows_are_in_range(tmp_path):
    frame, y = make_claims("2024-01-01", 0)
    frame.to_csv(tmp_path / "claims.csv", index=False)
    job = gs.Job(tmp_path / "claims.csv", random_state=0, directory=tmp_path / "job")
    for row_count in (40, 20, 20, 20):
        rows = job.pick(row_count)
        job.learn(rows, y[rows])
    assert main(["report", "--job", str(tmp_path / "job")]) == 0
    detector = gs.load(tmp_path / "job" / "detector.npz")
    later, y_later = make_claims("2024-06-01", 1)
    assert average_precision_score(y_later, detector.decision_function(later)) > 0.9
    assert detector.in_range(later).mean() > 0.97


def test_explanation_describes_unusual_date():
    frame, y = make_claims("2024-01-01", 0)
    frame = frame[(frame.reported.dt.day_of_week < 5) | y].reset_index(drop=True)
    frame.loc[0, ["began", "reported"]] = pd.Timestamp("2024-01-05"), pd.Timestamp("2024-01-07 03:00")
    X = encode_table(frame.assign(x=0.5)).filter(like="reported").to_numpy()
    explanation = open_input(frame).columns.columns[1].explain_value(X[0], X)
    for phrase in ("2.12 days after 'began', in the lowest", "within 2 hours of only", "on a Sunday"):
        assert phrase in explanation
