"""Runs each page's examples in order, in a temporary directory with the sample files that the page names.

A code block that starts with a "# Needs" comment, such as "# Needs a GPU.", is parsed but not executed. A
shell block with no `gpu-sampling` command is not executed either, but the benchmark scripts in it must exist.
"""

import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from manual_pages import CODE_BLOCK_PATTERN, PAGE_PATHS, REPOSITORY_ROOT, get_relative_path
from sample_files import FILE_WRITERS, label_sheet

from gpu_sampling.cli import main
from gpu_sampling.cli.arguments import parse_arguments
from gpu_sampling.utils.errors import InputError

CLI_COMMAND_PATTERN = re.compile(r"(^|\| )gpu-sampling ")
SHELL_OPERATORS = {"|", ">", "<", "&&"}


def run_page_examples(page_path):
    text = page_path.read_text("utf-8")
    for file_name, write_file in FILE_WRITERS.items():
        if file_name in text:
            write_file(file_name)
    namespace = {"__name__": "__main__"}
    for block in CODE_BLOCK_PATTERN.finditer(text):
        language = block["language"]
        code = textwrap.dedent(block["code"])
        parse_only = code.startswith("# Needs")
        for script_path in re.findall(r"python (bench/\S+)", code):
            assert (REPOSITORY_ROOT / script_path).is_file()
        if language == "python":
            # The leading newlines make a traceback's line numbers match the page's.
            line_offset = text.count("\n", 0, block.start("code"))
            code_object = compile("\n" * line_offset + code, page_path, "exec")
            if not parse_only:
                exec(code_object, namespace)
        elif language in ("sh", "bash", "console"):
            commands = split_commands(code, language)
            if any(CLI_COMMAND_PATTERN.search(command) for command in commands):
                for command in commands:
                    run_command(command, parse_only)


def split_commands(code, language):
    lines = code.replace("\\\n", "").splitlines()
    if language == "console":
        return [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    return lines


def run_command(command, parse_only):
    """Run a simple `gpu-sampling` command in-process, to avoid the import time, and any other in bash."""
    argv = shlex.split(command.replace("2>/dev/null", ""), comments=True)
    if argv[:1] != ["gpu-sampling"] or SHELL_OPERATORS.intersection(argv):
        if not parse_only:
            functions = f'python() {{ {shlex.quote(sys.executable)} "$@"; }}'
            functions += '; gpu-sampling() { python -m gpu_sampling "$@"; }'
            subprocess.run(["bash", "-ec", f"{functions}\n{command}"], check=True)
        return
    subcommand = argv[1]
    if parse_only or subcommand == "label":  # `label` starts a server and blocks until it is interrupted.
        parse_arguments(argv[1:])
        return
    if subcommand == "learn":
        for argument in argv:
            if "sheet-" in argument:
                label_sheet(Path(argument))
    assert main(argv[1:]) == 0, command


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=get_relative_path)
def test_page_examples_run(page_path, request):
    if page_path.name == "onnx.md":
        request.getfixturevalue("onnx_runtime")
    run_page_examples(page_path)


@pytest.mark.parametrize(
    ("block", "expected_error"),
    [
        ("python\nimport gpu_sampling as gs\ngs.unknown", AttributeError),
        ("python\n# Needs a GPU.\nX = (", SyntaxError),
        ("sh\ngpu-sampling sample missing.csv -n 5", AssertionError),
        ("sh\n# Needs a cluster.\ngpu-sampling sample pool.csv -n 5 --unknown", InputError),
        ("console\n$ cat pool.csv | gpu-sampling unknown", subprocess.CalledProcessError),
        ("sh\npython bench/missing.py", AssertionError),
    ],
)
def test_invalid_example_raises(block, expected_error):
    page_path = Path("page.md")
    page_path.write_text(f"```{block}\n```\n")
    with pytest.raises(expected_error):
        run_page_examples(page_path)
