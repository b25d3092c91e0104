"""A database query as an input table. See docs/databases.md. This module imports no third-party library."""

import os
import re
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from gpu_sampling.io.job_layout import SNAPSHOT_FILE
from gpu_sampling.utils.errors import InputError, Option
from gpu_sampling.utils.temporary import make_temporary_directory

_URI_ERROR = (  # it cannot quote the URI, since any part of a malformed one may be a password
    "The database URI is invalid. Expected postgresql://user:password@host:port/database?name=value, with "
    "special characters percent-encoded, or sqlite:///path."
)
_DATABASE = re.compile(r"(?i)\s*(postgres|sqlite|mysql|mariadb|mssql|oracle|jdbc)[\w+]*:|.*\bpassword\s*=")
# The password ends at the last @ before the parameters. libpq would take its remainder for a host name.
_POSTGRESQL_URI = re.compile(
    r"postgres(?:ql)?(?:\+\w+)?://(?:([^:/?=]*)(?::((?:(?!\?\w+=).)*))?@)?"
    r"((?:[\w.%,-]|\[[\w:%]+\]|:\d+\b)*)(?:/([^?@=]*))?(?:\?(.*))?"
)
# Group 1 is a literal or a comment, in which a semicolon does not end the statement.
_FINAL_SEMICOLON = re.compile(r"""('[^']*'|"[^"]*"|--.*|/\*(?s:.*?)\*/)|;(?:[\s;]|--.*|/\*.*?\*/)*+\Z""")


class _TemporaryPath(Path):
    """Unlike a Path, it supports weak references."""


class SqlSource:
    """A database query, accepted wherever a table is. Each use streams its result once into a snapshot.

    Parameters
    ----------
    uri : str or path
        "postgresql://user:password@host:5432/database", "sqlite:///shop.db", or a SQLite file's path.
    query : str, optional
        One SELECT statement. Omit it to read the only table of a SQLite file.

    Examples
    --------
    >>> gs.SqlSource("postgresql://ada:secret@localhost/shop", "select * from orders;")
    SqlSource('postgresql://localhost/shop', 'select * from orders')
    """

    def __init__(self, uri: str | os.PathLike[str], query: str | None = None) -> None:
        if not isinstance(uri, str | os.PathLike) or not isinstance(query, str | None):
            raise InputError(f"uri and query must be strings; got {type(uri)} and {type(query)}.")
        uri, self.query = os.fspath(uri).strip(), _FINAL_SEMICOLON.sub(r"\1", query or "").strip()
        self.files: list[Path] = []  # a snapshot is no more readable than these
        if match := _POSTGRESQL_URI.fullmatch(uri):
            *credentials, hosts, name, parameters = match.groups("")
            user_info = ":".join(quote(unquote_to_bytes(text), safe="") for text in credentials)
            defaults = f"client_encoding=UTF8&connect_timeout={os.environ.get('PGCONNECT_TIMEOUT', 20)}"
            self.database = f"postgresql://{hosts}/{name}"
            self._driver_uri = f"postgresql://{user_info}@{hosts}/{name}?{defaults}&{parameters}"
        elif uri.startswith("sqlite:///") or _is_sqlite_file(uri) or not re.search(r"[=@]|\w\w:", uri):
            self.files = [path := Path(re.sub(r"^sqlite:///([^?]*).*", r"\1", uri)).expanduser().resolve()]
            self.database, self._driver_uri = str(path), f"{path.as_uri()}?mode=ro"
        else:
            raise InputError(_URI_ERROR)
        self.metadata = {"database": self.database, "query": " ".join(redact_passwords(self.query).split())}

    def __repr__(self) -> str:
        return f"SqlSource({self.database!r}, {self.metadata['query']!r})"

    def write_snapshot(self, path: Path) -> None:
        """Write the query's result and `metadata` as Parquet. After an error, the caller deletes `path`."""
        if self.files and not self.files[0].is_file():
            raise InputError(f"There is no SQLite file at {self.database}.")
        if not self.files and not self.query:
            raise InputError(f"{self.database} is a database. Select its rows with ", Option("query"), ".")
        try:
            from gpu_sampling.io.readers.database import write_result

            if write_result(self._driver_uri, self.query, path, self.metadata):
                return
            message = f"The query returned no rows from {self.database}."
        except ImportError as error:
            message = f"Reading a database needs {error.name}. Install it: pip install 'gpu_sampling[sql]'"
        except InputError:
            raise
        except Exception as error:  # the drivers raise their own types, OSError and Arrow's
            cause = re.sub(r"(?s)^([A-Z_]+: )?(\[\w+\] )?|\n(LINE \d|Query was|query:).*", "", str(error))
            message = f"Cannot read {self.database}: {' '.join(redact_passwords(cause).split())}"
            message += ". Expected one SELECT statement." if "syntax error" in cause else ""
            if re.search(r"\bURI\b|percent-encoded", cause):  # libpq quotes the text that it cannot parse
                message = _URI_ERROR
        raise InputError(message)  # outside the handler, so that the driver's error is not chained

    def make_temporary_snapshot(self) -> Path:
        """Return the path of a private file, which is deleted when that object is garbage-collected."""
        with ExitStack() as stack:
            path = _TemporaryPath(stack.enter_context(make_temporary_directory()), SNAPSHOT_FILE)
            self.write_snapshot(path)
            weakref.finalize(path, stack.pop_all().close)
        return path


def find_database(data: Any, query: str | None = None) -> SqlSource | None:
    """Return the source if `data` is a SqlSource, a database URI or a SQLite file, or a list of just one."""
    items = data if isinstance(data, list | tuple) else [data]
    if not all(isinstance(item, str | os.PathLike | SqlSource) for item in items):
        return None
    if query is None and not any(map(_is_database, items)):
        return None
    if len(items) != 1:
        raise InputError(f"A query reads exactly one database, and no other table; got {len(items)} inputs.")
    return items[0] if isinstance(items[0], SqlSource) else SqlSource(items[0], query)


def redact_passwords(text: str) -> str:
    """Mask the passwords of URIs and connection strings, even after a conversion to a path."""
    return re.sub(r"(?i)(:/+[^\s/:]*:).*(?=@)|(password\s*=).*", r"\1\2***", text)


def _is_database(item: Any) -> bool:
    return isinstance(item, SqlSource) or bool(_DATABASE.match(str(item))) or _is_sqlite_file(item)


def _is_sqlite_file(name: Any) -> bool:
    """A missing file is recognised by its suffix, so that a job can be resumed without it."""
    with suppress(OSError, ValueError, RuntimeError):
        if (path := Path(name).expanduser()).is_file():  # not a pipe, which reading would consume
            with path.open("rb") as file:
                return file.read(16) == b"SQLite format 3\0"
        return bool(re.fullmatch(r"(\w:)?[^:=]*\.(db|sqlite3?)", str(name))) and not path.exists()
    return False
