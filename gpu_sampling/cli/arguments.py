"""The commands and their flags. This module imports no third-party library."""

import csv
import shlex
import sys
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from gpu_sampling.utils.errors import InputError, Option

_TABLES_HELP = "CSV, Parquet, xlsx or other table files, or a directory, read as one pool; - is stdin"


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def parse_arguments(argv: Sequence[str] | None) -> Namespace:
    parser = _Parser(
        prog="gpu-sampling",
        description="Find a rare class in a huge unlabelled table with a few hundred labels.",
        epilog="Start with label. Or by sheets: pick and learn a few times; pick --audit, learn; report.",
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (add_flags, summary) in _COMMANDS.items():
        add_flags(subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    return parser.parse_args(list(sys.argv[1:] if argv is None else argv) or ["--help"])


def format_flag(option: Option) -> str:
    """Format an option in an error message as its command-line flag."""
    name, value = {"X": "table"}.get(option.name, option.name).replace("_", "-"), option.value
    if value is None or isinstance(value, bool):
        return f"--no-{name}" if value is False else f"--{name}"
    items = value if isinstance(value, list | tuple) else [value]
    return f"--{name} {'...' if value is ... else shlex.quote(','.join(map(_quote_list_item, items)))}"


def _quote_list_item(item: object) -> str:
    text = str(item)
    return '"' + text.replace('"', '""') + '"' if len(text) > 1 and set(text) & set(',"') else text


def _add_demo_flags(parser: ArgumentParser) -> None:
    _add_simulation_flags(parser, "the plot (default: a new gpu-sampling-demo.png)")


def _add_simulate_flags(parser: ArgumentParser) -> None:
    parser.add_argument("tables", nargs="+", metavar="TABLE", help=_TABLES_HELP)
    parser.add_argument("--label", required=True, metavar="COL", help="the column of true labels")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--positive", metavar="V", help="the rare class (default: the rarer of two values)")
    add("--negative", metavar="V", help="the normal class; every other value is rare")
    _add_simulation_flags(parser, "also plot the learning curves, as .png, .svg or .pdf")
    _add_column_flags(parser)
    _add_read_flags(parser)


def _add_sample_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("tables", nargs="+", metavar="TABLE", help=_TABLES_HELP)
    add("-n", type=_parse_count, required=True, help="the number of rows")
    method_help = "a grid fitted to the data (default), Tagawa's grid, or simple random sampling"
    add("--method", type=str.lower, choices=("adaptive", "2rs", "srs"), default="adaptive", help=method_help)
    _add_output_flags(parser)
    add("--seed", type=_parse_integer, default=0, help="default: 0")
    _add_scan_flags(parser)
    _add_column_flags(parser)
    _add_read_flags(parser)


def _add_label_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--no-browser", action="store_true", help="only print the page's URL")
    parser.add_argument("--port", type=_parse_port, default=0, metavar="N", help="default: any free port")
    add = parser.add_argument
    add("--instructions", metavar="TEXT", help="text to show beside each row, from now on")
    add("--overlap", type=float, metavar="FRACTION", help="of the rows, to show to a second labeller too")
    _add_name_flag(parser)
    _add_new_job_flags(parser)


def _add_pick_flags(parser: ArgumentParser) -> None:
    parser.add_argument("-n", type=_parse_count, help="rows to pick (default: 40, then 20; 100 to audit)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--audit", action="store_true", help="pick rows that test the detector")
    add("--like", metavar="PHRASE", help="pick the rows whose text is most similar to this")
    add("--like-rows", dest="like", type=_parse_rows, metavar="R,R", help="or most similar to these rows")
    strategy_help = "relevance starts a review, which reads the likeliest rows; the job stores it"
    add("--strategy", choices=("uncertainty", "relevance"), help=strategy_help)
    _add_part_flag(parser, "draw the audit from this part of the pool only")
    parser.add_argument("--format", choices=("xlsx", "csv"), default="xlsx", help="default: xlsx")
    _add_new_job_flags(parser)


def _add_new_job_flags(parser: ArgumentParser) -> None:
    """For a command that creates the job if it does not exist."""
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"{_TABLES_HELP}; only for a new job")
    _add_job_flags(parser)
    parser.add_argument("--seed", type=_parse_integer, help="the seed of a new job (default: random)")
    _add_id_flag(parser)
    parser.add_argument("--label-column", metavar="COL", help="import the labels that this column has")
    _add_class_name_flags(parser, "; the job stores it")
    _add_scan_flags(parser)
    _add_column_flags(parser, with_keep=True)
    _add_read_flags(parser)


def _add_learn_flags(parser: ArgumentParser) -> None:
    parser.add_argument("sheet", metavar="SHEET", help="a workbook or CSV with the columns row and label")
    _add_job_flags(parser)
    parser.add_argument("--correct", action="store_true", help="let the sheet change existing labels")
    parser.add_argument("--any-row", action="store_true", help="accept rows that the job did not pick")
    _add_name_flag(parser)
    _add_class_name_flags(parser)
    _add_column_flags(parser, with_keep=True)
    _add_scan_flags(parser)
    _add_file_format_flags(parser.add_argument_group("reading the sheet"))


def _add_import_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("labels", metavar="LABELS", help="a table with the job's ID column and a label column")
    _add_job_flags(parser)
    add("--label-column", default="label", metavar="COL", help="default: label")
    add("--kind-column", metavar="COL", help="the subclass of each positive (default: kind, if present)")
    _add_class_name_flags(parser)
    _add_id_flag(parser)
    add("--correct", action="store_true", help="replace the job's labels where they differ")
    add("--skip-unknown", action="store_true", help="skip the labels of rows that the pool lacks")
    _add_column_flags(parser, with_keep=True)
    _add_scan_flags(parser)
    _add_read_flags(parser)


def _add_export_flags(parser: ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", type=_parse_output, metavar="FILE", help="the same as -o FILE")
    _add_job_flags(parser)
    _add_output_flags(parser, ", .xlsx")
    _add_scan_flags(parser)


def _add_onnx_flags(parser: ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE", help="the same as -o FILE")
    parser.add_argument("-o", "--output", metavar="FILE", help="default: detector.onnx in the job directory")
    parser.add_argument("--kinds", action="store_true", help="also output the kinds, which is slower")
    _add_job_flags(parser)
    _add_force_flag(parser)
    _add_scan_flags(parser)
    _add_column_flags(parser, with_keep=True)


def _add_append_flags(parser: ArgumentParser) -> None:
    parser.add_argument("tables", nargs="+", metavar="TABLE", help=_TABLES_HELP)
    _add_job_flags(parser)
    _add_scan_flags(parser)
    _add_column_flags(parser, with_keep=True)
    _add_read_flags(parser)


def _add_report_flags(parser: ArgumentParser) -> None:
    _add_job_flags(parser)
    parser.add_argument("-n", type=_parse_count, default=200, help="rows in suspects.csv (default: 200)")
    group = parser.add_argument_group("setting the threshold, which the job and its detector store")
    add = group.add_mutually_exclusive_group().add_argument
    add("--flags", type=_parse_integer, metavar="N", help="flag this many rows")
    add("--precision", type=_parse_fraction, metavar="P", help="the target precision, such as 0.9")
    add("--recall", type=_parse_fraction, metavar="R", help="the target recall, such as 0.9")
    add("--no-target", action="store_true", help="restore the model's default threshold")
    group.add_argument("--guaranteed", action="store_true", help="meet P or R with 95%% confidence, or fail")
    review_help = "review until this fraction of the positives is found, such as 0.95; the job stores it"
    parser.add_argument("--target-recall", type=_parse_fraction, metavar="R", help=review_help)
    parser.add_argument("--workload", action="store_true", help="also print recall by rows reviewed")
    parser.add_argument("--plan", action="store_true", help="also forecast the intervals of a further audit")
    _add_part_flag(parser, "print the estimates of this part of the pool only")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    _add_force_flag(parser)
    _add_scan_flags(parser)
    _add_column_flags(parser, with_keep=True)


def _add_score_flags(parser: ArgumentParser) -> None:
    _add_detector_flags(parser)
    _add_embedding_flag(parser, "the detector's model: its new directory, or its name to download it")
    parser.add_argument("--flagged", action="store_true", help="write only the rows that are flagged")
    parser.add_argument("--explain", action="store_true", help="add each row's reasons, which is far slower")


def _add_detector_flags(parser: ArgumentParser) -> None:
    """For a command that applies a saved detector to a table."""
    parser.add_argument("detector", metavar="DETECTOR", help="a detector.npz that `report` wrote")
    parser.add_argument("tables", nargs="+", metavar="TABLE", help=_TABLES_HELP)
    history_help = "earlier rows, for a detector with history features; may be repeated"
    parser.add_argument("--history", action="append", metavar="TABLE", help=history_help)
    parser.add_argument("--history-query", metavar="SQL", help="select them from the database in --history")
    _add_output_flags(parser)
    _add_scan_flags(parser)
    _add_read_flags(parser)


def _add_info_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--check", action="store_true", help="compare every GPU kernel with the CPU")
    parser.add_argument("--bench", action="store_true", help="time the main scans on the CPU and the GPU")


_COMMANDS = {
    "demo": (_add_demo_flags, "run a whole job on synthetic payments, and compare it with random sampling"),
    "simulate": (_add_simulate_flags, "on a labelled table, measure what a budget of N labels achieves"),
    "sample": (_add_sample_flags, "draw one batch of rows, with their inclusion probabilities"),
    "label": (_add_label_flags, "label rows in a browser, while the detector learns"),
    "pick": (_add_pick_flags, "write the next sheet of rows to label, and print its path"),
    "learn": (_add_learn_flags, "import the labels from a sheet"),
    "import-labels": (_add_import_flags, "import existing labels, matched by ID"),
    "export-labels": (_add_export_flags, "write a job's labels, with their IDs and cells"),
    "add": (_add_append_flags, "append a table to a job's pool, and report its drift"),
    "report": (_add_report_flags, "write a job's report.html, suspects.csv and detector.npz"),
    "score": (_add_score_flags, "score every row of a table with a detector"),
    "export-onnx": (_add_onnx_flags, "write a job's detector as an ONNX model"),
    "onnx-inputs": (_add_detector_flags, "write a table as the ONNX model's inputs, with history features"),
    "info": (_add_info_flags, "show the device and the versions in use"),
}


def _add_simulation_flags(parser: ArgumentParser, output_help: str) -> None:
    add, parse_budget = parser.add_argument, partial(_parse_integer, minimum=5)
    add("--budget", type=parse_budget, default=100, metavar="N", help="labels to train on (default: 100)")
    add("--runs", type=_parse_count, default=5, metavar="N", help="runs to average (default: 5)")
    add("--json", action="store_true", help="print the results as JSON")
    add("-o", "--output", metavar="FILE", help=output_help)
    _add_force_flag(parser)
    add("--seed", type=_parse_integer, default=0, help="the seed of the first run (default: 0)")
    _add_device_flag(parser)


def _add_output_flags(parser: ArgumentParser, more_suffixes: str = "") -> None:
    help_text = f"a .csv, .tsv, .csv.gz{more_suffixes} or .parquet file (default: CSV on standard output)"
    parser.add_argument("-o", "--output", type=_parse_output, metavar="FILE", help=help_text)
    _add_force_flag(parser)


def _add_part_flag(parser: ArgumentParser, help_text: str) -> None:
    parser.add_argument("--part", type=_parse_integer, metavar="K", help=help_text)


def _add_force_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace a file that is not an unedited output")


def _add_job_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--job", required=True, metavar="DIR", help="the job directory")
    parser.add_argument("--table", action="append", metavar="PATH", help="the new path of the job's table")


def _add_id_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--id-column", metavar="COL", help="identifies a row (default: a unique ID column)")


def _add_name_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--name", metavar="WHO", help="the labeller; if two disagree, both answers are kept")


def _add_class_name_flags(parser: ArgumentParser, help_suffix: str = "") -> None:
    parser.add_argument("--positive", metavar="WORD", help=f"your name for the rare class{help_suffix}")
    parser.add_argument("--negative", metavar="WORD", help="your name for the other rows")


def _add_device_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto", help="default: auto")


def _add_scan_flags(parser: ArgumentParser) -> None:
    _add_device_flag(parser)
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run the scans on this Dask cluster")


def _add_column_flags(parser: ArgumentParser, *, with_keep: bool = False) -> None:
    group = parser.add_argument_group("selecting columns")
    _add_list_flag(group, "--features", "use only these columns")
    _add_list_flag(group, "--ignore", "exclude these columns")
    if with_keep:
        _add_list_flag(group, "--keep", "also use these columns, even if they appear to leak the labels")
    _add_embedding_flag(group, "embed free text with this sentence-transformers model, a name or a directory")
    group = parser.add_argument_group("history features, for event data")
    _add_list_flag(group, "--entity-columns", "the IDs whose earlier events describe a row")
    group.add_argument("--time-column", metavar="COL", help="the events' time; '' removes history features")
    _add_list_flag(group, "--windows", "durations such as 1h,1d,30d (default: from the event rate)")


def _add_embedding_flag(group: Any, help_text: str) -> None:
    group.add_argument("--embedding-model", metavar="MODEL", help=help_text)


def _add_file_format_flags(group: Any) -> None:
    group.add_argument("--encoding", metavar="NAME", help="such as cp1252 or utf-16 (default: utf-8)")
    group.add_argument("--delimiter", metavar="MARK", help="one character, or the word tab")
    group.add_argument("--tab", metavar="NAME", help="the name or number of a workbook's tab")


def _add_read_flags(parser: ArgumentParser) -> None:
    query_help = "read this query's result; the table is a SQLite file, or a postgresql:// or sqlite:/// URI"
    parser.add_argument("--query", metavar="SQL", help=query_help)
    group = parser.add_argument_group("reading the table (a message says when one is needed)")
    _add_file_format_flags(group)
    add = group.add_argument
    add("--decimal", metavar="MARK", help="the decimal mark: . or ,")
    add("--date-order", metavar="ORDER", help="for dates such as 01/02/2024: dmy, mdy or ymd")
    add("--header", action=BooleanOptionalAction, help="whether the first row holds the column names")
    add("--skip-rows", type=_parse_integer, metavar="N", help="lines above the header")
    add("--skip-after-header", type=_parse_integer, metavar="N", help="lines between the header and the data")
    add("--skip-footer", type=_parse_integer, metavar="N", help="rows below the data")
    add("--no-tidy", dest="tidy", action="store_const", const=False, help="keep totals and notes as rows")
    _add_list_flag(group, "--missing", "additional strings that mean a missing value")
    _add_list_flag(group, "--numeric", "columns to read as numbers, dropping units and words")
    _add_list_flag(group, "--categorical", "columns to read as categories")


def _add_list_flag(group: Any, flag: str, help_text: str) -> None:
    group.add_argument(flag, type=_parse_list, action="extend", metavar="A,B", help=help_text)


def _parse_list(text: str) -> list[str]:
    """Parse `text` as CSV, so that an item that contains a comma can be quoted."""
    items = [item.strip() for line in csv.reader(text.splitlines(), skipinitialspace=True) for item in line]
    return list(filter(None, items))


def _parse_output(path: str) -> str | None:
    return None if path == "-" else path


def _parse_port(text: str) -> int:
    if (port := _parse_integer(text)) > 65535:
        raise ArgumentTypeError(f"expected a port <= 65535; got {port}")
    return port


def _parse_rows(text: str) -> list[int]:
    return list(map(_parse_integer, _parse_list(text)))


def _parse_fraction(text: str) -> float:
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        raise ArgumentTypeError(f"expected a fraction, such as 0.9 or 90%; got {text!r}") from None


def _parse_integer(text: str, minimum: int = 0) -> int:
    if not text.isdecimal() or len(text) > 18 or int(text) < minimum:
        raise ArgumentTypeError(f"expected an integer >= {minimum}; got {text!r}")
    return int(text)


_parse_count = partial(_parse_integer, minimum=1)
