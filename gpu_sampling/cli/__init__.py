"""The `gpu-sampling` command: arguments, messages and exit codes. See docs/cli.md."""

import os
import re
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext

from gpu_sampling.cli.arguments import format_flag, parse_arguments
from gpu_sampling.io.sql import redact_passwords
from gpu_sampling.utils.errors import DeviceError, InputError

EXIT_ERROR, EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 2, 130, 141  # the last two are 128 + the signal number
_EXIT_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP", "SIGBREAK")]


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    # A signal that is already handled or ignored, as under nohup, is left alone.
    signals = [number for number in _EXIT_SIGNALS if signal.getsignal(number) is signal.SIG_DFL]
    for number in signals:
        signal.signal(number, _exit_on_signal)
    try:
        _run_command(parse_arguments([_remove_credentials(arg) if "://" in arg else arg for arg in argv]))
    except InputError as error:
        return _report_error(error.format_message(format_flag))
    except DeviceError as error:
        return _report_error(str(error))
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        _flush_or_discard_stdout()
        return EXIT_BROKEN_PIPE
    except OSError as error:
        _flush_or_discard_stdout()
        return _report_error(f"{error}. Check the disk's free space and permissions, then rerun the command.")
    except MemoryError:
        return _report_error("Out of memory. Request fewer rows, or select fewer columns with --features.")
    finally:
        for number in signals:
            if signal.getsignal(number) is _exit_on_signal:
                signal.signal(number, signal.SIG_DFL)
    return 0


def _remove_credentials(argument: str) -> str:
    """`to_path` keeps a URI's credentials for later requests, so no message needs to redact them."""
    from gpu_sampling.utils.object_storage import SCHEMES, format_uri, to_path

    return re.sub(rf"(?is)({SCHEMES})://.*", lambda match: format_uri(to_path(match[0])), argument)


def _exit_on_signal(number: int, _: object) -> None:
    """Unwind the stack, to delete temporary files, which may be as large as the table."""
    for other in _EXIT_SIGNALS:  # a closed terminal sends SIGHUP twice
        signal.signal(other, signal.SIG_IGN)
    sys.exit(128 + number)


def _run_command(args: Namespace) -> None:
    # Imported after parsing, so that --help and usage errors do not wait for NumPy.
    from gpu_sampling.cli import commands, pipes, terminal
    from gpu_sampling.execution.dask.cluster import connected

    cluster = nullcontext() if getattr(args, "scheduler", None) is None else connected(args.scheduler)
    with terminal.log_to_stderr(), terminal.show_progress(), cluster:
        with pipes.spool_tables(args):
            getattr(commands, f"run_{args.command}".replace("-", "_"))(args)
        sys.stdout.flush()


def _report_error(message: str) -> int:
    print(f"gpu-sampling: {redact_passwords(message)}", file=sys.stderr)
    return EXIT_ERROR


def _flush_or_discard_stdout() -> None:
    """If the flush fails, redirect stdout to the null device, or Python reports the error again at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
