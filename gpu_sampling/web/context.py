"""The state that all requests share."""

from collections.abc import Callable, Sequence

from gpu_sampling.io.table import Table
from gpu_sampling.job.context import JobContext
from gpu_sampling.job.job import Job, get_context
from gpu_sampling.preprocessing.column_encoding import TableEncoding
from gpu_sampling.utils.errors import InputError, Option
from gpu_sampling.web.labeling_service import LabelingService
from gpu_sampling.web.prefetcher import QueryPrefetcher, TaskProgress
from gpu_sampling.web.row_view import RowView, RowViewCache

_CONTROLS = {  # how an error message refers to an option that has a control on the page
    "ignore": "its switch on the Start page",
    "keep": "“Keep” there",
    "positive": "the rare class's word",
    "flags": "The number of rows",
    "precision": "the precision",
    "recall": "the recall",
    "negative": "the other",
    "label_column": "“Label column”",
    "kind_column": "“Kind column”",
    "skip_unknown": "“Skip unknown rows”",
    "correct": "“Replace labels”",
}


class AppContext:
    """`annotator` is the first browser's name. `format_option` formats options with no control."""

    job: Job  # call its methods inside `prefetcher.acquire_job`
    job_context: JobContext
    service: LabelingService
    prefetcher: QueryPrefetcher

    def __init__(
        self, annotator: str = "", format_option: Callable[[Option], str] = str, audit_command: str = ""
    ) -> None:
        self.default_annotator, self.is_default_claimed = annotator, False
        self.format_option, self.audit_command = format_option, audit_command
        self.progress = TaskProgress()
        self.is_loaded = False
        self._row_views: RowViewCache | None = None

    def load_job(self, open_job: Callable[[], Job]) -> None:
        with self.progress.track_task("Reading the table"):
            self.job = open_job()
        self.job_context = context = get_context(self.job)
        self.directory, _ = context.get_directory_and_table()
        self.service = LabelingService(context)
        self.fetch_views([])
        self.prefetcher = QueryPrefetcher(context, self.service, self.progress, self.fetch_views)
        self.is_loaded = True

    def fetch_views(self, rows: Sequence[int]) -> dict[int, RowView]:
        """The cache of views is rebuilt if the job's rows or columns have changed."""
        context = self.job_context
        if self._row_views is None or self._row_views.input is not context.input:
            with context.hold_snapshot(), self.progress.track_task("Preparing the rows for display"):
                if self._row_views is None or self._row_views.input is not context.input:
                    self._row_views = RowViewCache(context)
        return self._row_views.fetch_views(rows)

    @property
    def table(self) -> Table:
        return self.job_context.get_directory_and_table()[1]

    @property
    def encoding(self) -> TableEncoding:
        assert self.job_context.input.columns is not None
        return self.job_context.input.columns

    def format_error(self, error: Exception) -> str:
        if not isinstance(error, InputError):
            return str(error)
        return error.format_message(lambda option: _CONTROLS.get(option.name) or self.format_option(option))
