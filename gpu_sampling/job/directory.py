"""The job directory's path, permissions and error messages. See docs/formats.md."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from gpu_sampling.io import job_layout
from gpu_sampling.io.job_layout import ARCHIVES_DIRECTORY, CACHE_DIRECTORY, JOB_FILE, LABELS_FILE, LOCK_FILE
from gpu_sampling.preprocessing.feature_store import FeatureStore
from gpu_sampling.utils.atomic import SourcePaths, make_directory, restrict_permissions
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.object_storage import ObjectPath, to_path
from gpu_sampling.utils.serialization import DESERIALIZATION_ERRORS
from gpu_sampling.utils.temporary import delete_abandoned_paths

START_HINT = "To start one, give its table to `pick` or to gs.Job."
_RECOVERY = (
    "Restore it from a backup, or start a job on the same table in a new directory and import this job's "
    f"{LABELS_FILE} and sheets.",
)


class JobDirectory:
    """It never writes the job's state: only `JobStore` does."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = to_path(path).expanduser().absolute()
        if isinstance(self.path, ObjectPath):
            raise InputError(f"The job directory must be local, because it needs locks; got {self.path}.")
        self.feature_store = FeatureStore(self.path / CACHE_DIRECTORY)
        self.sources: SourcePaths = ()  # no file that the job writes is more readable than these

    @property
    def is_writable(self) -> bool:
        return os.access(self.path, os.W_OK)

    @property
    def has_job(self) -> bool:
        return (self.path / JOB_FILE).exists()

    def check_job_file(self) -> None:
        """Raise InputError if the directory has labels or sheets but no job.json."""
        if self.has_job:
            return
        if any(self.path.glob(LABELS_FILE)) or any(self.path.glob(f"{job_layout.SHEET_PREFIX}*")):
            raise InputError(f"{self.path} has labels or sheets, but no {JOB_FILE}. ", *_RECOVERY)

    def require_job(self) -> None:
        self.check_job_file()
        if not self.has_job:
            raise InputError(f"There is no job in {self.path}. {START_HINT}")

    def create_directory(self, sources: SourcePaths) -> None:
        """Also deletes what killed commands left. Raises InputError if it is not a job, and not empty."""
        with self.translate_os_errors("created"):
            make_directory(self.path, sources)
            names = {path.name for path in self.path.iterdir() if not path.name.startswith(".")}
        self.check_job_file()
        unrelated = names - {CACHE_DIRECTORY, ARCHIVES_DIRECTORY, *job_layout.POOL_FILES}
        if unrelated and not self.has_job:
            raise InputError(
                f"{self.path} is not a job directory: it has no {JOB_FILE}, but holds {min(unrelated)}. "
                "Choose a new or empty directory."
            )
        for directory in (None, self.path, *self.path.glob("*/"), *self.path.glob(f"{CACHE_DIRECTORY}/*/")):
            delete_abandoned_paths(directory)

    def restrict_permissions(self, sources: SourcePaths) -> None:
        """Make the job's current and future files no more readable than any of `sources`."""
        self.sources = sources
        if not self.is_writable:
            return
        with self.translate_os_errors("written"):
            lock_path = self.path / LOCK_FILE
            if not lock_path.exists():  # the first transaction would create it with the default mode
                lock_path.touch()
            paths = list(self.path.iterdir())
            for name in (CACHE_DIRECTORY, ARCHIVES_DIRECTORY, job_layout.PARTS_DIRECTORY):
                paths.extend((self.path / name).rglob("*"))
            reserved = (path for path in paths if job_layout.is_reserved_path(path.relative_to(self.path)))
            restrict_permissions(self.path, reserved, sources)

    @contextmanager
    def translate_parse_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except DESERIALIZATION_ERRORS as error:
            message = f"{self.path / JOB_FILE} is not a gpu_sampling job, or is damaged ({error}). "
            raise InputError(message, *_RECOVERY) from error

    @contextmanager
    def translate_os_errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"The job directory {self.path} cannot be {verb}: {error}. No earlier label is lost."
            raise InputError(message) from error
