"""Currency amounts, units and percentages parse to the same values from text as from a workbook."""

import numpy as np
import pandas as pd
import pytest

import gpu_sampling as gs
from gpu_sampling.preprocessing.inputs import open_input

AMOUNTS = np.r_[37.25, 1335.25, 1234567.5, np.random.default_rng(0).lognormal(5, 2, 57).round(2)]
OTHER_COLUMN = np.linspace(0, 1, len(AMOUNTS)).round(4)


def format_english(amount):
    return f"{amount:,.2f}"


def format_german(amount):
    return format_english(amount).translate(str.maketrans(",.", ".,"))


def read_first_column(pool, **arguments):
    opened = open_input(pool, **arguments)
    return opened.source.take_rows(np.arange(opened.table.n_rows)).dense[:, 0]


def make_input_variants(cells, tmp_path):
    frame = pd.DataFrame({"amount": cells, "other": OTHER_COLUMN[: len(cells)]})
    frame.to_csv(tmp_path / "comma.csv", index=False)
    frame.to_csv(tmp_path / "semicolon.csv", index=False, sep=";", decimal=",")
    return frame, tmp_path / "comma.csv", tmp_path / "semicolon.csv"


@pytest.mark.parametrize("format_digits", [format_english, format_german])
@pytest.mark.parametrize(
    "template",
    ["₹{}", "R$ {}", "USD {}", "EUR{}", " $ {} ", "{}\xa0€", "{} Kč", "Rs. {}", "{}円", "US${}", "{} CHF"],
)
def test_currency_amounts_are_parsed(template, format_digits, tmp_path):
    numeric_encoding = open_input(pd.DataFrame({"amount": AMOUNTS, "other": OTHER_COLUMN})).columns
    for pool in make_input_variants([template.format(format_digits(amount)) for amount in AMOUNTS], tmp_path):
        np.testing.assert_array_equal(read_first_column(pool), AMOUNTS)
        np.testing.assert_array_equal(read_first_column(pool, columns=numeric_encoding), AMOUNTS)


@pytest.mark.parametrize(
    "expected_by_cell",
    [
        {
            " $-   ": 0,
            "$ -": 0,
            " $(1,335.25)": -1335.25,
            "($2.50)": -2.5,
            "-$3.50": -3.5,
            "'-$4": -4,
            "$1,335": 1335,
        },
        {" -   € ": 0, "12,- €": 12, "-1.335,25 €": -1335.25, "1.335 €": 1335, "2,50- €": -2.5},
        {"₹1,23,456.50": 123456.5, "₹12": 12, "-": np.nan},
        {"23%": 0.23, "-5 %": -0.05, "100%": 1, "(7%)": -0.07},
    ],
)
def test_accounting_formats_are_parsed(expected_by_cell, tmp_path):
    for pool in make_input_variants(list(expected_by_cell) * 3, tmp_path):
        np.testing.assert_array_equal(read_first_column(pool), list(expected_by_cell.values()) * 3)


@pytest.mark.parametrize("format_digits", [format_english, format_german])
@pytest.mark.parametrize("unit", [" kg", "m²", " km/h", ""])
def test_units_are_dropped_from_grouped_numbers(unit, format_digits, tmp_path):
    cells = [
        format_digits(1200)[:-3] + unit,
        "unknown",
        *(format_digits(amount) + unit for amount in AMOUNTS[2:]),
    ]
    for pool in make_input_variants(cells, tmp_path):
        actual = read_first_column(pool, options=gs.ReadOptions(numeric="amount"))
        np.testing.assert_array_equal(actual, [1200, np.nan, *AMOUNTS[2:]])


def test_ambiguous_amounts_are_rejected():
    with pytest.raises(gs.InputError, match=r"'1,200 kg' in row 0.*decimal"):
        read_first_column(pd.DataFrame({"a": ["1,200 kg", "7 kg"]}), options=gs.ReadOptions(numeric="a"))
    with pytest.raises(gs.InputError, match=r"several currencies \('\$', 'JPY'\)"):
        read_first_column(pd.DataFrame({"a": ["USD 12.50", "$3.00", "JPY 900"]}))


def test_codes_with_currency_prefix_are_categorical():
    encoding = open_input(pd.DataFrame({"a": ["CAD12", "CAD7"] * 9})).columns
    assert encoding.features[0].column_type == "category"


def test_percentages_score_equally_from_csv_and_workbook(tmp_path):
    frame = pd.DataFrame({"rate": np.arange(100) / 100, "other": np.arange(100) % 7})
    frame.to_excel(tmp_path / "pool.xlsx", index=False)
    frame.assign(rate=frame.rate.map("{:.0%}".format)).to_csv(tmp_path / "pool.csv", index=False)
    job = gs.Job(tmp_path / "pool.csv", random_state=0)
    job.learn(range(100), frame.rate >= 0.9)
    scores = [job.detector.decision_function(tmp_path / name) for name in ("pool.csv", "pool.xlsx")]
    np.testing.assert_array_equal(*scores)
    assert (scores[1][95:] > 0).all()
