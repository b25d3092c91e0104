"""A throwaway PostgreSQL server on 127.0.0.1, for the tests and bench/sql.py."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

USER, PASSWORD = "ada", "Zq7secretXw9"


def find_binary_directory():
    """Return None if the server is not installed. Debian keeps its programs off PATH."""
    programs = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")), shutil.which("initdb")]
    return next((Path(program).parent for program in programs if program), None)


@contextmanager
def run_server():
    """Yield the URI of an empty database. The server refuses to run as root, so root starts it as nobody."""
    binaries, account = find_binary_directory(), "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as directory:

        def run_program(name, *arguments):
            subprocess.run(
                [binaries / name, "-D", "data", *arguments],
                cwd=directory,
                user=account,
                check=True,
                stdout=subprocess.DEVNULL,
            )

        Path(directory, "password").write_text(PASSWORD)
        for path in (directory, Path(directory, "password")) if account else ():
            shutil.chown(path, account)
        run_program(
            "initdb",
            "-U",
            USER,
            "--auth=scram-sha-256",
            "--pwfile=password",
            "--no-sync",
            "--no-locale",
            "-E",
            "UTF8",
        )
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        run_program("pg_ctl", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k '' -F", "start")
        try:
            yield f"postgresql://{USER}:{PASSWORD}@127.0.0.1:{port}/postgres"
        finally:
            run_program("pg_ctl", "-m", "immediate", "stop")


def execute_statements(uri, *statements):
    """Return the rows of the last statement, if it is a SELECT."""
    from adbc_driver_postgresql import dbapi

    with dbapi.connect(uri, autocommit=True) as connection, connection.cursor() as cursor:
        for statement in statements:
            cursor.execute(statement)
        return cursor.fetchall() if statements[-1].startswith("select") else None
