"""Real-world variants of text files and workbooks give the clean file's values, or a specific error."""

import bz2
import csv
import datetime
import gzip
import io
import lzma
import re
import zipfile
from contextlib import contextmanager

import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_sampling.cli.arguments import format_flag
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.preprocessing.inputs import open_input
from gpu_sampling.utils.errors import InputError

CLEAN_CSV = "kind,size,count\nb,1234.5,3\na,-0.25,10\nb,7.75,-2\na,2000,0\n"
EXPECTED_FEATURES = [[0, 1, 1234.5, 3], [1, 0, -0.25, 10], [0, 1, 7.75, -2], [1, 0, 2000, 0]]
HEADER, BODY = CLEAN_CSV.split("\n", 1)
GERMAN_CSV = CLEAN_CSV.replace(",", ";").replace(".", ",")


def read_features(data):
    return np.concatenate(
        [batch.dense for partition in data.source.make_partitions(1000) for batch in partition.read_chunks()]
    )


@contextmanager
def assert_input_error(message):
    """Assert an InputError whose command-line form matches the pattern `message`."""
    with pytest.raises(InputError) as exception_info:
        yield
    actual = exception_info.value.format_message(format_flag)
    assert re.search(message, actual), actual


@pytest.fixture
def open_content(tmp_path):
    def open_content(content, name="table.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return open_input(tmp_path / name, options=ReadOptions(**options))

    return open_content


VARIANTS = {
    "clean": CLEAN_CSV,
    "bom": "\ufeff" + CLEAN_CSV,
    "utf-16 with bom": CLEAN_CSV.replace(",", "\t").encode("utf-16"),
    "big-endian": ("\ufeff" + CLEAN_CSV).encode("utf-16-be"),
    "crlf": CLEAN_CSV.replace("\n", "\r\n"),
    "cr": CLEAN_CSV.replace("\n", "\r"),
    "no final newline": CLEAN_CSV.rstrip(),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "pipes": CLEAN_CSV.replace(",", "|"),
    "decimal commas": GERMAN_CSV,
    "thousands points": GERMAN_CSV.replace("1234", "1.234").replace("2000", "2.000"),
    "thousands spaces": GERMAN_CSV.replace("1234", "1\xa0234"),
    "thousands commas": CLEAN_CSV.replace("1234.5", '"1,234.5"').replace("2000", '"2,000"'),
    "padded": CLEAN_CSV.replace(",", " , "),
    "space, then quotes": re.sub(r",([^,\n]+)", r', "\1"', CLEAN_CSV),
    "title": "Sales, by kind\n\n" + CLEAN_CSV,
    "padded title": "Sales,,\nRows,4,\n,,\n" + CLEAN_CSV,
    "title over two lines": '"Sales\nin May",,\n' + CLEAN_CSV,
    "long preamble": "# note\n" * 90 + CLEAN_CSV,
    "separator line": "sep=;\n" + GERMAN_CSV,
    "group names": ",measures,\n" + CLEAN_CSV,
    "blank rows": CLEAN_CSV.replace("\na", "\n\n  \n,,\n ,\na") + ",,\n",
    "trailing separator": CLEAN_CSV.replace("\n", ",\n"),
    "accounting format": CLEAN_CSV.replace("-0.25", "($0.25)").replace("-2", "2-").replace("7.75", "７.７５"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_give_clean_values(open_content, variant):
    data = open_content(VARIANTS[variant])
    assert data.table.names == ["kind", "size", "count"]
    np.testing.assert_array_equal(read_features(data), EXPECTED_FEATURES)


AMBIGUOUS_VARIANTS = {
    "units row": (f"{HEADER}\n,m,pcs\n{BODY}", "--skip-after-header 1", {"skip_after_header": 1}),
    "dashes for units": (f"{HEADER}\n,-,\n{BODY}", "--skip-after-header 1", {"skip_after_header": 1}),
    "two headers": (f"what,how big,how many\n{CLEAN_CSV}", "--skip-rows 1", {"skip_rows": 1}),
    "totals of other rows": (CLEAN_CSV + "Total,9000,70\n", "--skip-footer 1", {"skip_footer": 1}),
    "totals of other rows, and a note": (
        CLEAN_CSV + "Total,9000,70\nSource: us\n",
        "--skip-footer 2",
        {"skip_footer": 2},
    ),
    "one-word footer": (CLEAN_CSV + "\nend\n", "--skip-footer", {"skip_footer": 1}),
    "title, no header": ("Sales\n" + BODY, "--skip-rows 1", {"skip_rows": 1}),
    "utf-16": (CLEAN_CSV.encode("utf-16-le"), "--encoding", {"encoding": "utf-16-le"}),
    "cp1252": (CLEAN_CSV.replace("b", "é").encode("cp1252"), "--encoding", {"encoding": "cp1252"}),
    "unit": (CLEAN_CSV.replace("7.75", "7.75 m"), "--numeric '?size", {"numeric": ["size"]}),
}


@pytest.mark.parametrize("variant", AMBIGUOUS_VARIANTS)
def test_option_named_in_error_resolves_ambiguity(open_content, variant):
    content, flag, options = AMBIGUOUS_VARIANTS[variant]
    with assert_input_error(flag):
        open_content(content)
    np.testing.assert_array_equal(read_features(open_content(content, **options)), EXPECTED_FEATURES)


@pytest.mark.parametrize("content", ["a;b\n1.234;1\n2.500;5\n", 'a,b\n"1,234",1\n"2,500",5\n'])
def test_ambiguous_decimal_mark_raises(open_content, content):
    with assert_input_error("--decimal"):
        open_content(content)
    assert {read_features(open_content(content, decimal=mark))[0, 0] for mark in ".,"} == {1.234, 1234}


def test_ip_addresses_do_not_affect_decimal_mark(open_content):
    data = open_content("from,to,x\n" + "192.168.100.200,10.0.0.1,1.500\n" * 3)
    np.testing.assert_array_equal(read_features(data)[:, -1], 1.5)


@pytest.mark.parametrize(
    ("content", "has_header", "first_row"),
    [
        ("1,2.5\n3,4.5\n", False, [1, 2.5]),
        ("?,2.5\n3,4.5\n", False, [np.nan, 2.5]),
        ("NA,NA\n3,4.5\n", False, [np.nan, np.nan]),
        ("1,5;2,5\n3,5;4\n", False, [1.5, 2.5]),
        ("1.5e+00 2\n3 4\n", False, [1.5, 2]),
        ("a,1\nb,2\na,3\n", False, [1, 0, 1]),
        ("a,x\nb,y\na,y\n", False, [1, 0, 1, 0]),
        ("0,1,2\n.5,.1,.2\n.7,.3,.1\n", True, [0.5, 0.1, 0.2]),
        (",x\n5,1.5\n3,2\n", True, [1.5]),
        (",x\n5.5,1.5\n3,2\n", True, [5.5, 1.5]),
        ("Title,\nleft,right\na,x\nb,y\n", True, [1, 0, 1, 0]),
        ("x\n4\n5\n", True, [4]),
    ],
)
def test_header_is_detected_from_content(open_content, content, has_header, first_row):
    data = open_content(content)
    assert data.table.has_header == has_header
    np.testing.assert_array_equal(read_features(data)[0], first_row)


def test_first_row_of_years_is_ambiguous(open_content):
    content = "2021,2022,2023\n1.5,2,3\n4,2.5,1\n"
    with assert_input_error("--header or --no-header"):
        open_content(content)
    assert open_content(content, header=True).table.n_rows == 2
    assert open_content(content, header=False).table.n_rows == 3


def test_default_and_custom_missing_tokens_become_nan(open_content):
    data = open_content("x,y\n1,?\nNA,2\n,3\n #N/A ,-999.0\n5,sensor off\n", missing=["-999", "Sensor Off"])
    np.testing.assert_array_equal(
        read_features(data).T, [[1, *[np.nan] * 3, 5], [np.nan, 2, 3, np.nan, np.nan]]
    )
    assert "Gaps: 'x' (3), 'y' (3)" in data.columns.describe_columns()


LONG_CSV = "x,y\n" + "3,10000000\n5,20000000\n" * 150_000  # several of the reader's blocks


def test_fraction_after_many_integers_is_parsed(open_content):
    source = open_content(LONG_CSV + "0.4,1\n").source
    assert source.take_rows(np.array([300_000, 1])).dense.tolist() == [[0.4, 1], [5, 2e7]]


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (b"oops,1\n3,1\n", "'x' has 'oops' in row 300,000"),
        (b'"1,234",1\n', "'1,234' in row 300,000"),
        (b"1,2,3\n3,1\n", "line 300,002 .* has 3 cell"),
        (b"3,\xe9\n", "--encoding"),
        (b'3,"1\n3,1\n5,2\n', "never closed"),
        (b'3,"1\n' + b"3,1\n" * 800_000, "quote that is never closed"),
    ],
    ids=["word", "comma", "extra cell", "encoding", "unclosed quote", "unclosed quote, long"],
)
def test_error_in_late_block_is_reported(open_content, ending, message):
    with assert_input_error(message):
        open_content(LONG_CSV.encode() + ending)


def test_skip_footer_does_not_hide_earlier_ragged_row(open_content):
    with assert_input_error("'a,1'"):
        open_content(f"{HEADER}\na,1\n{BODY}", skip_footer=1)


def compress_zip(content):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("table.csv", content)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress), ("zip", compress_zip)],
)
def test_compressed_file_is_read_unless_truncated(open_content, suffix, compress):
    np.testing.assert_array_equal(
        read_features(open_content(compress(CLEAN_CSV.encode()), f"a[1].csv.{suffix}")), EXPECTED_FEATURES
    )
    with assert_input_error(f"truncated.csv.{suffix} cannot be read"):
        open_content(compress(CLEAN_CSV.encode())[:-12], f"truncated.csv.{suffix}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no data rows"),
        ("a,b,c\nr1,1,2,5\nr2,3,4,5\n", "has 3 cells but"),
        ("1," * 17_000, "16,000"),
        ("a\n" + "x" * (1 << 21), "1,048,576 bytes"),
    ],
    ids=["empty", "header only", "short header", "wide", "long cell"],
)
def test_unusable_files_raise(open_content, content, message):
    with assert_input_error(message):
        open_content(content)


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.floats(allow_nan=False), st.text(' ,;"\n\té=0a', max_size=6)), min_size=1, max_size=9
    ),
    st.sampled_from(",;\t"),
)
def test_csv_module_output_round_trips(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.mktemp("csv") / "table.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("x", "note"), *rows])
    data = open_input(path, features=["x"], options=ReadOptions(decimal="."))
    assert read_features(data)[:, 0].tolist() == [x for x, _ in rows]
    assert data.table.take_cells(np.arange(len(rows)))["note"].to_pylist() == [note for _, note in rows]


@pytest.mark.parametrize("ending", ["", "\n", "\r\n\r\n", "\n,,,\n"])
def test_last_cell_resembling_rows_is_read(open_content, ending):
    data = open_content('x,note\n1.5,a\n2.5,"b\n3,""c"""' + ending)
    assert data.table.take_cells([1])["note"].to_pylist() == ['b\n3,"c"']


@pytest.mark.parametrize("row_count", [3, 500])
@pytest.mark.parametrize(
    "template", ["Hello,\nwhere is order {}?", "Hi\r\n\r\nit is late; see {}", "bay {} row 3\nbay 4 row 5"]
)
def test_single_column_with_line_breaks_is_read(open_content, template, row_count):
    cells = list(map(template.format, range(row_count)))
    data = open_content("note\n" + "".join(f'"{cell}"\n' for cell in cells))
    assert data.table.take_cells(np.arange(data.table.n_rows))["note"].to_pylist() == cells


def test_semicolon_in_single_column_of_sentences_is_not_a_delimiter(open_content):
    data = open_content("note\n" + "".join(f"order {i} is late; please check\n" for i in range(50)))
    assert (data.table.names, data.table.n_rows) == (["note"], 50)


def test_unclosed_quote_in_single_column_raises(open_content):
    with assert_input_error("never closed"):
        open_content('note\n"a\nb"\n"c\nd\ne\n')


def test_delimiter_is_not_taken_from_lines_of_quoted_cells(open_content):
    assert open_content('"x","note"\n' + '"0.5","a;\nb;\nc;\nd"\n' * 30).table.names == ["x", "note"]


def make_workbook(tabs):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in tabs.items():
        tab = workbook.create_sheet(name)
        for row in rows:
            tab.append(row)
    workbook.save(stream := io.BytesIO())
    return stream.getvalue()


def test_workbook_with_title_margin_and_numbers_as_text_is_read(open_content):
    day = datetime.date(2024, 1, 31)
    rows = [["kind", "size", "count", "day"], ["b", "1234,5", 3, day], ["a", -0.25, 10.0, day], []]
    rows += [["b", 7.75, "-2", day], ["a", 2000, False, day]]
    data = open_content(
        make_workbook({"data": [[], [None, "Sales"], *([None, *row] for row in rows)]}), "a.xlsx"
    )
    np.testing.assert_array_equal(read_features(data), EXPECTED_FEATURES)
    assert data.table.take_cells([1]).to_pylist() == [
        {"kind": "a", "size": "-0,25", "count": "10", "day": "2024-01-31"}
    ]


def test_ambiguous_first_tab_requires_tab_option(open_content):
    content = make_workbook({"notes": [["read me"]], "Data": [["x"], [1], [5]]})
    with assert_input_error(r"'notes', 'Data'.*--tab"):
        open_content(content, "a.xlsx")
    assert read_features(open_content(content, "a.xlsx", tab="data")).tolist() == [[1], [5]]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_late_ragged_row_in_other_encoding_prints_no_traceback(tmp_path):
    (tmp_path / "late.csv").write_bytes((CLEAN_CSV + BODY * 5000 + "Grüße\n").encode("cp1252"))
    with assert_input_error("--encoding"):
        open_input(tmp_path / "late.csv")


ROWS = [f"{'ab'[i % 2]},{i * 1.5},{i * i}" for i in range(40)]


@pytest.mark.parametrize(
    "line_suffixes",
    [
        {3: ",,check this"},
        {0: ",,Prepared by us", 5: ',,"Rate,\nnet",0.2'},
        dict.fromkeys(range(16), ",") | {2: ",see"},
    ],
)
def test_note_that_lengthens_rows_is_excluded(open_content, line_suffixes):
    lines = [line + line_suffixes.get(i, "") for i, line in enumerate([HEADER, *ROWS])]
    np.testing.assert_array_equal(
        read_features(open_content("\n".join(lines))), read_features(open_content("\n".join([HEADER, *ROWS])))
    )


def test_stray_separator_is_not_treated_as_note(open_content):
    for note in ("", ",,note"):
        with assert_input_error("line [36]"):
            open_content("\n".join([HEADER, ROWS[0], ROWS[1] + note, *ROWS[2:4], "a,1,500,7", *ROWS]))
    with assert_input_error("line 3"):
        open_content("\n".join([HEADER + ",", ROWS[0], "a,1,500,7", *ROWS]))


def test_row_numbers_without_header_cell_are_excluded(open_content):
    data = open_content(HEADER + "".join(f'\n"{3 * i}",{line}' for i, line in enumerate(BODY.split())))
    np.testing.assert_array_equal(read_features(data), EXPECTED_FEATURES)
    with assert_input_error("has 3 cells"):
        open_content(HEADER + "".join(f"\n7,{line}" for line in BODY.split()))


@pytest.mark.parametrize("summary", ["{city} Average,{mean:.2f}", "Subtotal,{sum:.2f}\nAverage,{mean}"])
def test_group_means_are_excluded(open_content, summary):
    x = np.random.default_rng(0).uniform(1, 99, (3, 7)).round(2)
    lines = ["city,x"]
    for city, group in zip("abc", x, strict=True):
        lines += [
            *(f"{city},{value}" for value in group),
            summary.format(city=city, sum=group.sum(), mean=group.mean()),
        ]
    data = open_content("\n".join([*lines, f"Grand Average,{x.mean():.2f}"]))
    np.testing.assert_array_equal(read_features(data)[:, -1], x.ravel())


def test_average_as_category_is_kept(open_content):
    rows = "Good,4,2024\nPoor,2,2024\nAverage,3,2024\n" * 20
    assert len(read_features(open_content("rating,stars,year\n" + rows))) == 60


@pytest.mark.parametrize(
    "template", ["R {:,.2f}", "R{:.2f}", "RM{:,.2f}", "Rp{:,.0f}", "Rs.{:.0f}", "KSh {:,.0f}"]
)
def test_short_currency_codes_are_parsed(open_content, template):
    amounts = np.arange(1, 41) ** 3
    data = open_content("amount,x\n" + "".join(f'"{template.format(amount)}",1.5\n' for amount in amounts))
    np.testing.assert_array_equal(read_features(data)[:, 0], amounts)


def test_room_numbers_are_not_parsed_as_ringgit(open_content):
    data = open_content("room,x\n" + "RM 101,1\nRM 102,2\n" * 9)
    assert "'room' (2 levels)" in data.columns.describe_columns()


@pytest.mark.parametrize("template", ["%Y-%m-%d_%H-%M-%S", "%Y_%m_%d_%H_%M_%S", "%Y%m%d_%H-%M-%SZ"])
def test_file_name_datetime_formats_are_parsed(open_content, template):
    times = [datetime.datetime(2024, 1, 28) + datetime.timedelta(seconds=40_001 * i) for i in range(40)]
    actual = read_features(open_content("at\n" + "\n".join(t.strftime(template) for t in times)))
    expected = read_features(open_content("at\n" + "\n".join(t.strftime("%Y-%m-%d %X") for t in times)))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("note", ["Note: sensor swapped,,", "* checked by hand,,"])
def test_note_between_rows_is_excluded(open_content, note):
    with_note = open_content("\n".join([HEADER, *ROWS[:5], note, *ROWS[5:]]))
    np.testing.assert_array_equal(
        read_features(with_note), read_features(open_content("\n".join([HEADER, *ROWS])))
    )
    with_similar_row = open_content("\n".join([HEADER, *ROWS[:5], note, "Re: sensor,1,2", *ROWS[5:]]))
    assert len(read_features(with_similar_row)) == 42


def test_month_dot_year_is_parsed_as_date(open_content):
    lines = (f"{i % 12 + 1:02}.{2020 + i // 12},{i % 3 + 1}.2024" for i in range(40))
    description = open_content("\n".join(["booked,x", *lines])).columns.describe_columns()
    assert "Numbers: 'x'" in description
    assert "'booked' (a date" in description


def test_unpaired_quotes_in_tsv_are_literal(tmp_path):
    notes = ['"Stop" he said', "plain", '"never closed', "in between", '"shut" and 5" long']
    (tmp_path / "a.tsv").write_text("x\tnote\n" + "".join(f"{i}.5\t{n}\n" for i, n in enumerate(notes)))
    assert open_input(tmp_path / "a.tsv").table.take_cells(np.arange(5))["note"].to_pylist() == notes
    (tmp_path / "b.tsv").write_text('x\tnote\n1.5\t"""Stop"" he said"\n2.5\t"a b"\n')
    cells = open_input(tmp_path / "b.tsv").table.take_cells(np.arange(2))
    assert cells["note"].to_pylist() == ['"Stop" he said', "a b"]
