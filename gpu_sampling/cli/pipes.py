"""Spools piped tables and query results to files, because a pool is read several times."""

import shutil
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from gpu_sampling.io.job_layout import SNAPSHOT_FILE, STDIN_FILE
from gpu_sampling.io.overwrite_policy import check_output_path
from gpu_sampling.io.sql import find_database
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.temporary import make_temporary_directory

_STDIN_NAMES = ("-", "/dev/stdin")


@contextmanager
def spool_tables(args: Namespace) -> Iterator[None]:
    """Replace each pipe or database in `args.tables` with a file: in the job directory, or else temporary."""
    tables = (args.tables or getattr(args, "table", None) or []) if "tables" in args else []
    source = find_database(tables, args.query) if "tables" in args else None
    if source and getattr(args, "output", None):
        check_output_path(args.output, source.files)
    pipe_indices = [i for i, table in enumerate(tables) if table in _STDIN_NAMES or Path(table).is_fifo()]
    job_path, is_addition = getattr(args, "job", None), args.command == "add"
    if len(pipe_indices) > 1 and (job_path or sum(table in _STDIN_NAMES for table in tables) > 1):
        raise InputError(f"Expected at most one piped table; got {len(pipe_indices)}. Save the others first.")
    with ExitStack() as stack:
        for i in [0] if source else pipe_indices:
            write = source.write_snapshot if source else partial(_copy_pipe, tables[i])
            if job_path:
                from gpu_sampling.job.dataset.snapshots import snapshot_database, store_snapshot
                from gpu_sampling.job.directory import JobDirectory

                store = partial(snapshot_database, source) if source else partial(store_snapshot, write)
                path = stack.enter_context(store(JobDirectory(job_path), is_addition))
            else:
                name = STDIN_FILE if tables[i] in _STDIN_NAMES else f"pipe-{i + 1}"
                path = stack.enter_context(make_temporary_directory()) / (SNAPSHOT_FILE if source else name)
                write(path)
            tables[i] = str(path)
        yield


def _copy_pipe(pipe: str, destination: Path) -> None:
    if pipe in _STDIN_NAMES and (sys.stdin is None or sys.stdin.isatty()):
        raise InputError(f"{pipe} means standard input, but nothing is piped in. Name a file instead.")
    with ExitStack() as stack:
        source = sys.stdin.buffer if pipe in _STDIN_NAMES else stack.enter_context(Path(pipe).open("rb"))
        shutil.copyfileobj(source, stack.enter_context(destination.open("wb")))
    if not destination.stat().st_size:
        raise InputError(f"Read 0 bytes from the pipe {pipe}. Check the command that writes to it.")
