"""The routes of the Start, Audit and Results screens, and of file transfers."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from flask import request, send_file
from flask.typing import ResponseReturnValue

from gpu_sampling.evaluation.recall_bound import forecast_audit_fraction
from gpu_sampling.io.job_layout import DETECTOR_FILE, REPORT_FILE
from gpu_sampling.io.writers import write_rows
from gpu_sampling.job.audit_stopping import is_unfinished, stop_audits
from gpu_sampling.job.context import JobContext
from gpu_sampling.job.review import DEFAULT_TARGET_RECALL
from gpu_sampling.preprocessing.history_proposal import propose_history
from gpu_sampling.reports.files import build_found_batch, build_report_page, write_ranked_rows
from gpu_sampling.sheets.exchange import DEFAULT_AUDIT_SIZE, set_class_names
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.temporary import make_temporary_directory
from gpu_sampling.web.label_issues import find_label_issues
from gpu_sampling.web.labeling_views import render_row_view, show_history, show_next_row
from gpu_sampling.web.rendering import (
    app,
    blueprint,
    get_annotator,
    get_class_names,
    get_indices,
    get_session,
    get_text,
    is_edited,
    render_template,
    render_view,
)

_MAX_AUDIT_SIZE, _SUSPECT_COUNT = 10_000, 200
_MAX_UPLOAD_BYTES = 1 << 28
_SLIDER_STEPS = (10, 12, 15, 20, 25, 30, 40, 50, 60, 80)  # the threshold slider's row counts, in each decade


@blueprint.get("/home")
def show_home() -> str:
    state = app.service.state
    if not state.log:
        return show_start()
    is_auditing = state.pending_audit_rows and state.log[-1].row in state.held_out_rows
    return show_audit() if is_auditing else show_next_row()


@blueprint.get("/start")
def show_start() -> str:
    encoding, leakage = app.encoding, app.prefetcher.leakage_error
    proposal = propose_history(app.table, encoding)
    target_recall = app.service.state.target_recall or DEFAULT_TARGET_RECALL
    fractions = {count: forecast_audit_fraction(count, target_recall) for count in (50, 300, 1000)}
    values = {"encoding": encoding, "leakage": leakage, "proposal": proposal, "audit_fractions": fractions}
    return render_view("start.html", "start", **values)


@blueprint.post("/start")
def save_settings() -> str:
    """The field `leave` marks an automatic save, because the user is opening another screen."""
    with app.service.transaction() as transaction:
        old_names = get_class_names()
        rare, normal = (
            (get_text(field, "word") or field) if is_edited(field) else name
            for field, name in zip(("rare", "normal"), old_names, strict=True)
        )
        if (class_names := (rare, normal)) != old_names:
            set_class_names(app.job_context.store, transaction, class_names, old_names)
    _save_aim()
    names = app.encoding.names
    keys = ("previous", "selected", "ignore", "keep")
    previous, selected, ignore, keep = ({names[j] for j in get_indices(key, len(names))} for key in keys)
    ignore, enabled = (ignore | (previous - selected)) - keep, selected - previous - keep - ignore
    history: dict[str, Any] = {}
    if ("history" in request.form) != ("had_history" in request.form):
        proposal = {option.name: option.value for option in propose_history(app.table, app.encoding)}
        history = proposal if "history" in request.form else {"time_column": ""}
    if ignore or keep or enabled or history:
        if "leave" in request.form and app.service.state.test_audits:
            raise InputError("Changing the columns ends the audit's estimates. Save, or switch them back.")
        with app.prefetcher.acquire_job("Reading the columns") as context, context.hold_command_lock():
            app.job.choose_columns(ignore=sorted(ignore), keep=sorted(keep | enabled), **history)
            # Only the Keep button exempts a column from the leakage check.
            kept = [name for name in context.config.kept_columns if name not in enabled]
            context.commit_state(context.state, replace(context.config, kept_columns=kept))
    return "" if "leave" in request.form else show_next_row()


@blueprint.get("/audit")
def show_audit() -> str:
    with app.service.transaction():
        row = app.service.assign_next_audit_row(get_session())
    if row is not None:
        return render_row_view(row, "audit", "audit")
    state = app.service.state
    if state.test_audits and not state.pending_audit_rows and is_unfinished(state, state.test_audits[-1]):
        _stop_audits()  # its last rows were skipped
    sizes = {"default_size": DEFAULT_AUDIT_SIZE, "max_size": _MAX_AUDIT_SIZE}
    if state.target_recall and not state.pending_audit_rows:
        with app.prefetcher.acquire_job("Checking the review"):
            review = app.prefetcher.review_status = app.job.get_review_status()
        return render_view("review_audit.html", "audit", review=review, **sizes)
    return render_view("audit.html", "audit", **sizes)


@blueprint.post("/stop-audit")
def stop_audit() -> str:
    _stop_audits()
    return show_audit()


@blueprint.post("/release-audits")
def release_audits() -> str:
    if app.service.state.needs_audit_labels:
        _stop_audits()
        with app.service.transaction():
            app.service.state = app.service.state.prepare_query()
        get_session().min_log_length = len(app.service.state.log)
    return show_next_row()


@blueprint.post("/audit")
def draw_audit() -> str:
    size = request.form.get("size", 0, int)
    if not 0 < size <= _MAX_AUDIT_SIZE:
        raise InputError(f"An audit here has 1 to {_MAX_AUDIT_SIZE:,} rows.")
    with app.prefetcher.acquire_job("Drawing the audit") as context:
        if not context.state.pending_audit_rows:  # otherwise this is a repeated request
            with app.service.transaction():
                app.service.release_unanswered_rows(get_session())
            if not len(app.job.audit(size, request.form.get("part", type=int))):
                raise InputError("No row is left to audit: each has been offered.")
    return show_audit()


@blueprint.get("/plan")
def show_audit_plan() -> str:
    with app.prefetcher.acquire_job("Scoring the pool") as context:
        is_blocked = context.state.pending_audit_rows or context.find_leakage()
        plan = () if is_blocked else app.job.plan_audit()
    return render_template("plan.html", plan=plan, class_names=get_class_names())


@blueprint.post("/import-labels")
def import_labels() -> str:
    request.max_content_length = _MAX_UPLOAD_BYTES
    form, upload = request.form, request.files["labels"]
    names = ("label_column", "kind_column", "positive", "negative")
    settings: dict[str, Any] = {name: text for name in names if (text := form.get(name, "").strip())}
    settings |= {name: name in form for name in ("correct", "skip_unknown")}
    with make_temporary_directory() as directory, app.prefetcher.acquire_job("Importing the labels"):
        upload.save(path := directory / f"labels{''.join(Path(upload.filename or '').suffixes[-2:])[-12:]}")
        try:
            return show_history(str(app.job.import_labels(path, **settings)))
        except InputError as error:
            raise InputError(app.format_error(error).replace(str(path), upload.filename or "")) from error


@blueprint.post("/export-labels/<any(csv, xlsx, parquet):suffix>")
def export_labels(suffix: str) -> ResponseReturnValue:
    with make_temporary_directory() as directory, app.prefetcher.acquire_job("Exporting the labels"):
        app.job.export_labels(path := directory / f"labels.{suffix}")
        return _send_temporary_file(path)


@blueprint.get("/label-issues")
def show_label_issues() -> str:
    with app.prefetcher.acquire_job("Checking the labels") as context:
        hidden_rows = app.service.overlap.find_rows(app.service.state, get_annotator())
        rows, state = [row for row in find_label_issues(context) if row not in hidden_rows], context.state
    return render_template("label_issues.html", rows=rows, state=state, class_names=get_class_names())


@blueprint.get("/results")
def show_results() -> str:
    with _acquire_results() as context:
        n_rows = context.pool.n_rows
        row_counts = (step * 10**power for power in range(19) for step in _SLIDER_STEPS)
        page = build_report_page(app.job, [*(count for count in row_counts if count < n_rows), n_rows])
    return render_view("results.html", "results", page=page, layout="layout.html", audit_command=None)


@blueprint.post("/threshold")
def set_threshold() -> str:
    form = request.form
    target: dict[str, Any] = {"flags": form.get("flags", -1, int)}  # None would reset the threshold
    if form.get("measure") in ("precision", "recall"):
        target = {form["measure"]: form.get("percent", 0.0, float) / 100, "guaranteed": "guaranteed" in form}
    with _acquire_results():
        app.job.set_threshold(**({} if "reset" in form else target))
    return show_results()


@blueprint.post("/flagged")
def request_flagged_rows() -> str:
    """The list stays fixed, although its labels retrain the detector."""
    with _acquire_results() as context:
        rows, session = context.get_evaluator().find_flagged_rows().tolist(), get_session()
        session.requested_rows = [row for row in rows if row not in context.state.answered_rows]
        session.request_description = "Flagged rows"
    return show_next_row()


@blueprint.post("/download/<any(page, suspects, flagged, found, detector):name>")
def download_file(name: str) -> ResponseReturnValue:
    """The job's own files are not written, since the user may have edited them."""
    job, file_name = app.job, {"page": REPORT_FILE, "detector": DETECTOR_FILE}.get(name, f"{name}.csv")
    with make_temporary_directory() as directory, _acquire_results() as context:
        path = directory / file_name
        if name == "page":
            values = {"page": build_report_page(job), "audit_command": app.audit_command}
            path.write_text(render_template("report.html", **values), "utf-8")
        elif name == "detector":
            job.detector.save(path)
        elif name == "found":
            write_rows(path, [build_found_batch(context)])
        elif name == "suspects":
            write_ranked_rows(job, job.suspects(_SUSPECT_COUNT), path)
        else:
            write_ranked_rows(job, context.get_evaluator().find_flagged_rows(), path)
        return _send_temporary_file(path)


def _save_aim() -> None:
    form, target_recall = request.form, None
    if form.get("aim") == "review":
        target_recall = round(form.get("target_percent", 0.0, float) / 100, 10)
    if is_edited("aim") or (target_recall is not None and is_edited("target_percent")):
        with app.prefetcher.acquire_job("Changing the aim") as context:
            context.set_target_recall(target_recall)


def _send_temporary_file(path: Path) -> ResponseReturnValue:
    return send_file(io.BytesIO(path.read_bytes()), as_attachment=True, download_name=path.name)


def _stop_audits() -> None:
    service, session = app.service, get_session()
    with app.job_context.hold_command_lock(), service.transaction():
        session.lease_row(None)
        service.state = stop_audits(service.state, session.get_rows_leased_by_others())
        session.undo_stack = ()


@contextmanager
def _acquire_results() -> Iterator[JobContext]:
    with app.prefetcher.acquire_job("Scoring the pool") as context:
        if count := len(context.state.pending_audit_rows):
            raise InputError(f"The results are shown when the audit is finished. Rows left: {count:,}.")
        yield context
