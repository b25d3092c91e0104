"""File names in a job directory. Commands that only avoid these names need not import the job package."""

from pathlib import Path

JOB_FILE, LABELS_FILE = "job.json", "labels.csv"
REPORT_FILE, SUSPECTS_FILE, DETECTOR_FILE = "report.html", "suspects.csv", "detector.npz"
FOUND_FILE = "found.csv"  # the positives of a review
POOL_FILES = STDIN_FILE, SNAPSHOT_FILE = "standard-input", "query-snapshot.parquet"  # of a pipe or a database
PARTS_DIRECTORY = "parts"  # copies of the tables that were added from memory, a pipe or a database
ARCHIVES_DIRECTORY, CACHE_DIRECTORY = "archives", "cache"
SHEET_PREFIX, SHEET_INDEX_FILE = "sheet-", "sheets.json"
LOG_TAIL_PREFIX = "log-tail-"
LOCK_FILE, COMMAND_LOCK_FILE = ".lock", ".turn"

_STATE_FILES = (JOB_FILE, LABELS_FILE, SHEET_INDEX_FILE, LOCK_FILE, COMMAND_LOCK_FILE, *POOL_FILES)
_RESULT_FILES = (REPORT_FILE, SUSPECTS_FILE, DETECTOR_FILE, FOUND_FILE)


def format_sheet_name(number: int, audit: bool, suffix: str) -> str:
    return f"{SHEET_PREFIX}{number:02d}{'-audit' if audit else ''}{suffix}"


def is_job_path(path: Path) -> bool:
    """Return whether `path` is reserved by an existing job."""
    path = path.resolve()
    job_directories = (parent for parent in path.parents[:2] if (parent / JOB_FILE).exists())
    return any(is_reserved_path(path.relative_to(directory)) for directory in job_directories)


def is_reserved_path(relative_path: Path) -> bool:
    """Return whether jobs use `relative_path`, which is relative to the job directory."""
    name = relative_path.parts[0].lower()
    prefixes = SHEET_PREFIX, LOG_TAIL_PREFIX, "detector-format-"
    is_reserved_file = name in _STATE_FILES + _RESULT_FILES or name.startswith(prefixes)
    is_reserved_directory = name in (CACHE_DIRECTORY, ARCHIVES_DIRECTORY, PARTS_DIRECTORY)
    return is_reserved_directory or (len(relative_path.parts) == 1 and is_reserved_file)
