"""One table in every format, and split over tabs, files and partitions."""

import gzip
import io
import json
import struct
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from gpu_sampling.io.options import ReadOptions
from gpu_sampling.io.readers import records
from gpu_sampling.preprocessing.inputs import open_input
from gpu_sampling.utils.errors import InputError

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "city": RNG.choice(["Bern", "Oslo"], 30),
        "x": RNG.normal(0, 50, 30).round(2),
        "n": RNG.integers(0, 99, 30),
    }
)
HEAD, TAIL = FRAME[:25], FRAME[25:]


def assert_input_equals(data, frame):
    """Assert that the features are the columns of `frame`, with its values."""
    assert data.columns.input_names == list(frame)
    assert data.source.n_rows == len(frame)
    X = data.source.take_rows(np.arange(len(frame))).dense
    for name, cells in frame.items():
        if cells.dtype.kind in "if":
            np.testing.assert_array_equal(X[:, data.columns.output_sources.index(name)], cells)
        else:
            assert data.table.take_cells(np.arange(len(frame)))[name].to_pylist() == cells.tolist()


def make_xlsb(frame):
    """Build a minimal [MS-XLSB] workbook, since no library writes the format."""

    def encode_record(record_type, body=b""):
        prefix = [record_type] if record_type < 128 else [record_type & 127 | 128, record_type >> 7]
        return bytes([*prefix, len(body)]) + body

    def encode_string(text):
        return struct.pack("<I", len(text)) + text.encode("utf-16-le")

    dimensions = struct.pack("<4I", 0, len(frame), 0, frame.shape[1] - 1)
    sheet = encode_record(0x81) + encode_record(0x94, dimensions) + encode_record(0x91)
    for i, row in enumerate([list(frame), *frame.to_numpy()]):
        sheet += encode_record(0, struct.pack("<I", i) + bytes(13))
        for j, cell in enumerate(row):
            position = struct.pack("<II", j, 0)
            if isinstance(cell, str):
                sheet += encode_record(6, position + encode_string(cell))
            else:
                sheet += encode_record(5, position + struct.pack("<d", cell))
    workbook = (
        encode_record(0x9C, bytes(8) + encode_string("rId1") + encode_string("data"))
        + encode_record(0x90)
        + encode_record(0x84)
    )
    format_relationship = (
        '<Relationships><Relationship Id="{}" Type="{}" Target="{}"/></Relationships>'.format
    )
    relationship_namespace = "http://schemas.openxmlformats.org/officeDocument/2006/relationships/"
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr(
            "_rels/.rels",
            format_relationship("rId1", relationship_namespace + "officeDocument", "xl/workbook.bin"),
        )
        archive.writestr("xl/workbook.bin", workbook)
        archive.writestr(
            "xl/_rels/workbook.bin.rels",
            format_relationship("rId1", relationship_namespace + "worksheet", "worksheets/sheet1.bin"),
        )
        archive.writestr("xl/worksheets/sheet1.bin", sheet + encode_record(0x92) + encode_record(0x82))
    return stream.getvalue()


def write_to_bytes(write, **options):
    write(stream := io.BytesIO(), **options)
    return stream.getvalue()


JSON_LINES = FRAME.to_json(orient="records", lines=True).encode()
FORMATS = {
    "a.jsonl": JSON_LINES,
    "a.ndjson": b"\xef\xbb\xbf" + JSON_LINES.replace(b"\n", b"\r\n\r\n"),
    "lines.txt": JSON_LINES,
    "a.jsonl.gz": gzip.compress(JSON_LINES),
    "a.json": FRAME.to_json(orient="records", indent=2).encode(),
    "a.feather": write_to_bytes(FRAME.astype({"city": "category"}).to_feather, chunksize=7),
    "a.arrow": write_to_bytes(pl.from_pandas(FRAME).write_ipc),
    "a.arrows": write_to_bytes(pl.from_pandas(FRAME).write_ipc_stream),
    "a.xlsb": make_xlsb(FRAME),
    "a.parquet.gzip": FRAME.to_parquet(compression="gzip"),
    "a.parquet.gz": FRAME.to_parquet(compression="gzip"),
    "000000_0": FRAME.to_parquet(),
    "parquet.csv": FRAME.to_parquet(),
    "workbook": write_to_bytes(FRAME.to_excel, index=False),
    "a.csv.gzip": gzip.compress(FRAME.to_csv(index=False).encode()),
    "to_string.txt": FRAME.to_string().encode(),
    "no index.txt": FRAME.to_string(index=False).encode(),
    "spaces.txt": FRAME.to_csv(sep=" ", index=False).encode(),
    "R.txt": FRAME.to_csv(sep=" ", quoting=2, index_label=False).encode(),
}


@pytest.mark.parametrize("name", FORMATS)
def test_all_formats_give_same_table(tmp_path, name):
    (tmp_path / name).write_bytes(FORMATS[name])
    for _ in range(2):  # the second time from the cache
        assert_input_equals(open_input(tmp_path / name, cache=tmp_path / "cache"), FRAME)


@pytest.mark.parametrize("header", ["", "x n"])
@pytest.mark.parametrize("number_format", ["%.18e", "%10.2f", "%-10.2f", "% .2f"])
def test_savetxt_output_is_read(tmp_path, number_format, header):
    X = np.tile(FRAME[["x", "n"]], (20, 1))
    X[-1] = -12345678.5  # too wide for its column
    np.savetxt(tmp_path / "X.txt", X, number_format, header=header)
    assert_input_equals(
        open_input(tmp_path / "X.txt"), pd.DataFrame(X, columns=header.split() or ["column_1", "column_2"])
    )


@pytest.mark.parametrize("layout", ["index", "no index", "left"])
def test_aligned_names_and_cells_may_contain_spaces(tmp_path, layout):
    frame = FRAME.replace("Bern", "New York").rename(columns={"x": "air temperature [K]"})
    rows = [list(frame), *frame.to_numpy()]
    left_aligned = "\n".join(f"{city:<10}{x:<21}{n}" for city, x, n in rows)
    (tmp_path / "a.txt").write_text(
        left_aligned if layout == "left" else frame.to_string(index=layout == "index")
    )
    assert_input_equals(open_input(tmp_path / "a.txt"), frame)


@pytest.mark.parametrize(
    "text", ["home town\nNew York\nSan Diego", "net weight\n12 kg\n13 kg", "at\n1 Elm\n2 Oak"]
)
def test_single_column_with_spaces_is_not_split(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    name = text.partition("\n")[0]
    assert open_input(tmp_path / "a.csv", options=ReadOptions(categorical=name)).table.names == [name]


@pytest.mark.parametrize("block_size", [1, 1000])
def test_json_with_late_nested_and_mixed_type_keys(tmp_path, monkeypatch, block_size):
    monkeypatch.setattr(records, "_BLOCK_CHARACTERS", block_size)
    rows = [
        {"x": 1, "at": "2024-01-28T10:00:00+01:00"},
        {"x": "2.5", "in": {"y": 7}},
        {"in": {"y": 8}, "x": None},
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = open_input(tmp_path / "a.jsonl", features=["x", "in.y"])
    np.testing.assert_array_equal(
        data.source.take_rows(np.arange(3)).dense.T, [[1, 2.5, np.nan], [np.nan, 7, 8]]
    )
    assert data.table.take_cells([0])["at"].to_pylist() == [rows[0]["at"]]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (JSON_LINES + b'{"x": 1\n' + JSON_LINES, {}, "line 31 cannot be read as JSON"),
        (JSON_LINES + b"7\n", {}, "line 31 .* must be an object"),
        (FRAME.to_json().encode(), {}, "one object, not one for each row"),
        (b"x,y\n1,a\n2,\x81\n", {"encoding": "cp1252"}, r"not cp1252 text: see line 3\.(?!.*cp1252)"),
        (b"x,y\n" + b"1,a\n" * 9000 + b"2,\xe9\n", {}, "not utf-8 text: see line 9,002.*cp1252"),
    ],
    ids=["invalid JSON", "not an object", "column-oriented JSON", "invalid cp1252", "invalid UTF-8"],
)
def test_read_error_names_line(tmp_path, content, options, message):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_input(tmp_path / "a", options=ReadOptions(**options))


def write_workbook(path, hidden=(), **frames):
    with pd.ExcelWriter(path, engine="openpyxl") as workbook:
        for name, frame in frames.items():
            frame.to_excel(workbook, sheet_name=name, index=False)
            workbook.sheets[name].sheet_state = "hidden" if name in hidden else "visible"
    return path


def test_tabs_with_same_header_are_concatenated(tmp_path, caplog):
    path = write_workbook(
        tmp_path / "a.xlsx", May=HEAD, Key=pd.DataFrame({"about": ["x is in mm"]}), June=TAIL.iloc[:, ::-1]
    )
    assert_input_equals(open_input(path), FRAME)
    assert "the tabs 'May', 'June', not 'Key'" in caplog.text
    assert_input_equals(open_input(path, options=ReadOptions(tab=1)), HEAD)


@pytest.mark.parametrize(
    "second_tab", [HEAD[HEAD.x > 40], TAIL.assign(more=1)], ids=["subset of the first", "extra column"]
)
def test_ambiguous_second_tab_raises(tmp_path, second_tab):
    with pytest.raises(InputError, match="the tabs 'May', 'June'"):
        open_input(write_workbook(tmp_path / "a.xlsx", May=HEAD, June=second_tab))


def test_hidden_tab_is_read_only_on_request(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", hidden=["Old"], May=HEAD, Old=TAIL)
    assert_input_equals(open_input(path), HEAD)
    assert_input_equals(open_input(path, options=ReadOptions(tab="old")), TAIL)
    with pytest.raises(InputError, match="the hidden tabs 'Old'"):
        open_input(path, options=ReadOptions(tab="July"))


def write_files(path, files):
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(
            content if isinstance(content, bytes) else content.to_csv(index=False).encode()
        )
    return path


README = b"Sales of May, by city.\nAsk Ann, or Bob.\n"
DIRECTORIES = {
    "txt": {"1.csv": HEAD, "2.txt": TAIL},
    "unknown suffix": {"early.csv": HEAD, "late.log": TAIL},
    "parts": {"0.part": HEAD, "1.part": TAIL, "README": README},
    "no suffix": {"part-0": HEAD.to_parquet(), "part-1": TAIL.to_parquet()},
    "mixed formats": {
        "a.jsonl": HEAD.to_json(orient="records", lines=True).encode(),
        "b.feather": write_to_bytes(TAIL.to_feather),
    },
    "empty": {"0.csv": b"", "1.csv": HEAD, "2.csv": FRAME[:0], "3.csv.gz": gzip.compress(b""), "4.csv": TAIL},
    "empty Parquet": {
        "0.parquet": pd.DataFrame().to_parquet(),
        "1.parquet": FRAME.to_parquet(),
        "2.parquet": b"",
    },
    "unrelated files": {
        "1.csv": FRAME,
        "1.csv.bak": FRAME,
        "1.txt": README,
        "2.png": b"\x89PNG",
        "a.json": b'{"rows": 30}',
    },
    "index in one file": {"1.csv": HEAD, "2.csv": TAIL.to_csv().encode()},
}


@pytest.mark.parametrize("case", DIRECTORIES)
def test_directory_gives_all_rows(tmp_path, case):
    assert_input_equals(open_input(write_files(tmp_path, DIRECTORIES[case])), FRAME)


def test_directory_warns_of_skipped_files_and_rejects_corrupt_shard(tmp_path, caplog):
    assert_input_equals(
        open_input(write_files(tmp_path, {"1.csv": HEAD, "README.txt": README, "old/2.csv": TAIL})), HEAD
    )
    assert "'README.txt', 'old'" in caplog.text
    with pytest.raises(InputError, match=r"2\.txt is not utf-8"):
        open_input(write_files(tmp_path, {"2.txt": b"city,x,n\nK\xf6ln,1,2\n"}))


def test_files_may_differ_in_unused_columns(tmp_path):
    for files in (
        {"1.csv": HEAD.assign(extra=0.5), "2.csv": TAIL},
        {"1.csv": HEAD, "2.csv": TAIL.assign(extra=0.5)},
    ):
        data = open_input(write_files(tmp_path, files), ignore=["extra"])
        assert_input_equals(data, FRAME)
        assert_input_equals(open_input(tmp_path, columns=data.columns), FRAME)
        assert data.table.take_cells([0, 29])["extra"].null_count == 1
        with pytest.raises(InputError, match=r"2\.csv does not have .* 'extra'.* ignore=\['extra'\]"):
            open_input(tmp_path)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("path_form", ["directory", "*", "*/*/0.*", "pattern"])
def test_hive_partitions_add_columns(tmp_path, suffix, path_form):
    hive = tmp_path / "run=3" / "hive"
    frame = FRAME.sort_values("city").assign(year=2024)[["x", "n", "city", "year"]]
    for city, rows in frame.groupby("city"):
        rows = rows[["x", "n"]]
        write_files(
            hive, {f"city={city}/year=2024/0.{suffix}": rows if suffix == "csv" else rows.to_parquet()}
        )
    if path_form == "directory":
        paths = hive
    elif path_form == "pattern":
        paths = hive / "*/*/0.*"
    else:
        paths = sorted(hive.glob(path_form))
    data = open_input(paths)
    assert_input_equals(data, frame)
    assert_input_equals(open_input(hive / "city=Oslo", columns=data.columns), frame[frame.city == "Oslo"])


def test_json_lists_keep_their_type(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"x": 1.5, "v": [1.5, 2]}\n{"x": 2, "v": []}\n')
    assert open_input(tmp_path / "a.jsonl").table.schema.field("v").type == pa.list_(pa.float64())
