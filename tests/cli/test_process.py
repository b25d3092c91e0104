"""The command as a process: its flags, imports, streams and exit codes."""

import io
import os
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from cli_tools import fill_sheet, run_subprocess

import gpu_sampling as gs
from gpu_sampling.cli import arguments, installation, terminal
from gpu_sampling.execution import progress
from gpu_sampling.utils.errors import DeviceError

LIST_IMPORTS_SCRIPT = "import atexit; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
SAMPLE = ("sample", "parts.csv", "-n", "500")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and pipes")


def get_imported_modules(*args):
    completed = run_subprocess(*args, setup_code=LIST_IMPORTS_SCRIPT)
    assert completed.returncode == 0, completed.stderr
    return set(completed.stderr.splitlines()[-1].split())


def test_help_imports_no_library():
    assert not get_imported_modules("pick", "--help") & {"numpy", "pyarrow", "tqdm"}


def test_commands_import_only_required_libraries(cli, labels):
    fill_sheet(cli.pick_sheet())
    slow_imports = {"sklearn", "pandas", "matplotlib", "dask", "cupy"}
    training_imports = {"sklearn", "pandas"}  # scikit-learn imports pandas wherever it is installed
    for args, allowed in (
        (SAMPLE, set()),
        (("pick", "parts.csv", "--job", "fresh"), set()),
        (("learn", "job/sheet-02.csv", "--job", "job"), training_imports),
        (("pick", "--job", "job", "--audit"), set()),
        (("report", "--job", "job"), set()),
        (("score", "job/detector.npz", "parts.csv"), set()),
    ):
        modules = get_imported_modules(*args)
        assert "numpy" in modules, args
        assert modules & slow_imports <= allowed, args


def test_no_command_shows_help():
    completed = subprocess.run(
        [sys.executable, "-m", "gpu_sampling"], capture_output=True, text=True, check=True
    )
    assert "simulate" in completed.stdout


@pytest.mark.parametrize("args", ["sample t -n 1", "pick --job j", "score d t", "simulate t --label y"])
def test_every_read_option_has_flag(args):
    parsed = arguments.parse_arguments(args.split())
    assert {field.name for field in fields(gs.ReadOptions)} <= vars(parsed).keys()


def test_list_flags_accumulate_and_support_quoting():
    args = arguments.parse_arguments([*SAMPLE, "--ignore", 'a, "b, c",', "--ignore", "d e"])
    assert args.ignore == ["a", "b, c", "d e"]


def test_read_flags_are_passed_to_reader(cli):
    Path("cp1252.csv").write_bytes(Path("parts.csv").read_text().replace("north", "nörd").encode("cp1252"))
    assert "--encoding" in cli.expect_error("sample", "cp1252.csv", "-n", 9)
    assert "nörd" in cli("sample", "cp1252.csv", "-n", 50, "--encoding", "cp1252")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("sampel", "invalid choice"),
        ("sample parts.csv", "-n"),
        ("sample parts.csv -n -3", "expected an integer >= 1"),
        ("sample parts.csv -n 601", "pool of 600"),
        ("sample absent.csv -n 3", "does not exist"),
        ("sample parts.csv -n 3 -o absent/out.csv", "missing or read-only"),
        ("sample parts.csv -n 3 --scheduler=", "address is empty"),
        ("pick --job job", "no job"),
        ("pick parts.csv --job job --positive no", "two different words"),
        ("pick parts.csv --job job -n 200000", "at most"),
        ("score absent.npz parts.csv", "absent.npz"),
    ],
)
def test_invalid_arguments_print_one_error(cli, args, message):
    assert message in cli.expect_error(*args.split())


def test_suggested_command_runs_in_shell(cli):
    sheet = cli("pick", "parts.csv", "--job", "my job")
    command = re.search("Next: gpu-sampling (.*)", cli.err)[1]
    completed = subprocess.run(
        f'"{sys.executable}" -m gpu_sampling {command}', shell=True, capture_output=True, text=True
    )
    assert completed.returncode == 0
    assert f"{sheet} has no label" in completed.stderr


@posix_only
@pytest.mark.parametrize("args", [SAMPLE, ("pick", "parts.csv", "--job", "job")])
def test_broken_pipe_prints_no_error(cli, args):
    reader, writer = os.pipe()
    os.close(reader)
    completed = run_subprocess(*args, stdout=writer)
    os.close(writer)
    assert completed.returncode == 141
    assert "Error" not in completed.stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk_on_stdout_is_reported(cli):
    with Path("/dev/full").open("wb") as full_device:
        completed = run_subprocess(*SAMPLE, stdout=full_device)
    assert completed.returncode == 2
    assert "free space" in completed.stderr.splitlines()[-1]


@posix_only
@pytest.mark.parametrize("signal_number", [2, 15])
def test_signal_exits_quietly_and_removes_temporary_files(cli, signal_number):
    Path("temporary").mkdir()
    setup_code = (
        "import signal; signal.signal(2, signal.default_int_handler); os.environ['TMPDIR'] = 'temporary'\n"
        f"os.fsync = lambda descriptor: signal.raise_signal({signal_number})"
    )
    completed = run_subprocess(*SAMPLE, "-o", "out.csv", setup_code=setup_code)
    assert completed.returncode == 128 + signal_number
    assert "Traceback" not in completed.stderr
    assert sorted(path.name for path in Path().rglob("*")) == ["parts.csv", "temporary"]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_bar_is_shown_only_on_terminal(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(terminal, "_DELAY_SECONDS", 0)
    with terminal.show_progress():
        for done, total in ((70, 0), (10, 100), (100, 100), (10, 100)):
            progress.report_progress(done, total)
    assert ("rows" in stream.getvalue()) == is_terminal


def test_info_reports_why_gpu_is_unavailable(cli, monkeypatch):
    def raise_device_error():
        raise DeviceError("CUDA cannot start: no driver")

    monkeypatch.setattr(installation, "load_cuda_backend", raise_device_error)
    monkeypatch.setattr("gpu_sampling.backends.load_cuda_backend", raise_device_error)
    assert re.search(r"numpy +\d.*gpu +none. CUDA cannot start: no driver", cli("info"), re.DOTALL)
    assert cli.get_exit_code("info", "--check") == 2
    assert "no driver" in cli.err
    assert "no driver" in cli.expect_error(*SAMPLE, "--device", "cuda")
