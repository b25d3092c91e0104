"""The routes that show rows, record answers and list them."""

from dataclasses import replace
from typing import Any, cast
from urllib.parse import urlencode

import numpy as np
from flask import abort, current_app, request
from flask.typing import ResponseReturnValue

from gpu_sampling.io.arrow import to_text_columns
from gpu_sampling.io.column_names import normalize_name
from gpu_sampling.job.agreement import describe_agreement
from gpu_sampling.job.label_log import LabelEntry, select_current_entries
from gpu_sampling.job.state import JobState, LabelingSettings
from gpu_sampling.reports.files import PAGE_TOP_ROW_COUNT
from gpu_sampling.utils.errors import InputError
from gpu_sampling.web.labeling_service import StaleAnswerError
from gpu_sampling.web.rendering import (
    app,
    blueprint,
    get_annotator,
    get_indices,
    get_session,
    get_text,
    is_edited,
    render_template,
    render_view,
)

_LABELS = {"rare": True, "normal": False, "skip": None}
_HISTORY_KEYS = ("text", "answer", "limit")
_ADJACENT_ROW_COUNT, _HISTORY_PAGE_SIZE = 3, 100


@blueprint.get("/")
def show_shell() -> str:
    return render_template("shell.html", token=request.args["token"])


@blueprint.get("/status")
def get_status() -> dict[str, Any]:
    """`row` and `log_length` describe the tab's view. `alert` says why its row is out of date."""
    progress = app.progress
    status: dict[str, Any] = {
        "description": progress.description,
        "done": progress.done,
        "total": progress.total,
    }
    if app.is_loaded:
        get_annotator()  # stores a changed name
        row, has_lease = request.args.get("row", type=int), get_session().renew_lease()
        log = app.job_context.store.read_snapshot().state.log
        new_entries = log[request.args.get("log_length", len(log), int) :]
        status["has_new_answers"] = bool(new_entries)
        is_labelled = any(entry.row == row and entry.label is not None for entry in new_entries)
        if row is not None and (is_labelled or not has_lease):
            key = 3 if row in app.service.state.held_out_rows else 2
            status["alert"] = f"Row {row} has gone to another labeller or tab. Press {key} for the next row."
    return status


@blueprint.get("/label")
def show_next_row() -> str:
    with app.service.transaction():
        row = _assign_next_row()
    return _render_label_view(row)


@blueprint.get("/row/<int:row>")
def show_row(row: int, alert: str = "") -> str:
    _validate_answerable_row(row)
    with app.service.transaction():
        app.service.assign_row(get_session(), row)
    next_view = request.values.get("next", "history")
    return render_row_view(row, next_view, f"row/{row}?{urlencode({'next': next_view})}", alert)


@blueprint.post("/row/<int:row>")
def record_answer(row: int) -> ResponseReturnValue:
    form, service, next_view = request.form, app.service, request.form.get("next")
    if form.get("answer") not in _LABELS:
        abort(400)
    _validate_answerable_row(row)
    try:
        with service.transaction():  # one write stores both the answer and the next assignment
            answer, log_length = _read_answer(row), form.get("log_length", 0, int)
            service.record_answer(
                get_session(), answer, log_length, resolves_dispute="resolves_dispute" in form
            )
            next_row = _assign_next_row() if next_view == "label" else None
    except StaleAnswerError as error:
        return show_row(row, str(error)), 409
    if next_view in ("audit", "results"):  # views.py imports this module
        return cast(str, current_app.view_functions[f"views.show_{next_view}"]())
    return _render_label_view(next_row) if next_view == "label" else show_history()


@blueprint.post("/undo/<int:row>")
def undo_answer(row: int) -> ResponseReturnValue:
    with app.service.transaction():
        is_undone = app.service.undo_answer(get_session(), row)
    alert = f"Row {row} has been answered again since, so it was not undone. You can change your answer here."
    return show_row(row) if is_undone else (show_row(row, alert), 409)


@blueprint.post("/labeling-settings")
def save_labeling_settings() -> str:
    settings = LabelingSettings(get_text("instructions") or "", request.form.get("overlap", 0.0, float) / 100)
    if not 0 <= settings.overlap <= 1:
        raise InputError("The share of rows for a second labeller must be 0 to 100 per cent.")
    with app.service.transaction():
        edited = {name: value for name, value in settings._asdict().items() if is_edited(name)}
        app.service.state = replace(app.service.state, labeling=app.service.state.labeling._replace(**edited))
    return "" if "leave" in request.form else show_next_row()


@blueprint.post("/like")
def search_similar_rows() -> str:
    rows, phrase = get_indices("row", app.table.n_rows), request.form.get("phrase", "").strip()
    query = rows or phrase
    matches = app.prefetcher.find_similar_rows(query) if query else []
    if query and not matches:
        raise InputError("No new row is like that.")
    if phrase or (rows and not app.service.state.needs_audit_labels):  # a phrase's form asks for consent
        with app.service.transaction():
            app.service.state = app.service.state.prepare_query(query)
    return _request_rows(matches, f"Like row {rows[0]}" if rows else f"Like “{phrase}”")


@blueprint.post("/suspects")
def request_top_rows() -> str:
    return _request_rows(get_indices("row", app.table.n_rows)[:PAGE_TOP_ROW_COUNT], "Top suspects")


@blueprint.get("/adjacent/<int:row>")
def show_adjacent_rows(row: int) -> str:
    _validate_row(row)
    table = app.table
    rows = np.arange(max(row - _ADJACENT_ROW_COUNT, 0), min(row + _ADJACENT_ROW_COUNT + 1, table.n_rows))
    lines = zip(rows, *to_text_columns(table.take_cells(rows)), strict=True)
    fragment = [span.fragment for span in table.spans if span.start <= row][-1]
    offset = row - next(span.start for span in table.spans if span.fragment is fragment)
    return render_template(
        "adjacent_rows.html",
        row=row,
        names=table.names,
        lines=() if app.encoding.history else lines,  # the row's view has its earlier events instead
        source=fragment.source_name,
        offset=offset,
    )


@blueprint.get("/history")
def show_history(message: str = "") -> str:
    """In response to an answer or an import, it keeps the session's last filter."""
    session = get_session()
    with app.service.transaction():
        session.lease_row(None)
        state = app.service.state
    if request.endpoint == "views.show_history":
        session.history_query = {key: request.args[key] for key in _HISTORY_KEYS if request.args.get(key)}
    text, answer, limit = (session.history_query.get(key, "").strip() for key in _HISTORY_KEYS)
    hidden_rows = app.service.overlap.find_rows(state, get_annotator())
    log = state.log if answer == "skip" else reversed(state.log)  # an audit's rows must be answered in order
    entries = (
        (e, _get_entry_status(state, e)) for e in log if e.action != "undo" and e.row not in hidden_rows
    )
    return render_view(
        "history.html",
        f"history?{urlencode(session.history_query)}".rstrip("?"),
        tab="history",
        entries=[
            (entry, status) for entry, status in entries if _matches_filter(entry, status, text, answer)
        ],
        limit=int(limit) if limit.isdecimal() else _HISTORY_PAGE_SIZE,
        hidden_count=len(hidden_rows),
        agreement=describe_agreement(state),
        message=message,
    )


def _get_entry_status(state: JobState, entry: LabelEntry) -> str:
    if entry not in (entries := state.active_entries.get(entry.row, [])):
        return "undone"
    if len(entries) > 1 and entry not in select_current_entries(entries):
        return "replaced"
    return "disputed" if entry.row in state.disputes else ""


def _matches_filter(entry: LabelEntry, status: str, text: str, answer: str) -> bool:
    """Only a row number matches an entry that was undone or replaced."""
    if not answer and text in ("", str(entry.row)):
        return True
    if status in ("undone", "replaced") or entry.label != _LABELS.get(answer, entry.label):
        return False
    fields = (normalize_name(field or "") for field in (entry.annotator, entry.subclass, entry.note))
    return text == str(entry.row) or any(normalize_name(text) in field for field in fields)


def _request_rows(rows: list[int], description: str) -> str:
    session = get_session()
    if session.row is not None and session.row in session.requested_rows and not rows:
        session.abandoned_rows.add(session.row)
    session.requested_rows, session.reopened_rows, session.request_description = rows, set(rows), description
    return show_next_row()


def _assign_next_row() -> int | None:
    """After a search, wait for rows that were queried with its labels."""
    session, prefetcher = get_session(), app.prefetcher
    prefetched = prefetcher.rows if prefetcher.log_length >= session.min_log_length else []
    if prefetcher.is_exhausted:
        session.abandoned_rows.clear()
    row = app.service.assign_next_row(session, get_annotator(), prefetched)
    if session.min_log_length > prefetcher.min_log_length and row not in session.requested_rows:
        prefetcher.min_log_length = session.min_log_length
    return row


def _get_defaults(row: int) -> tuple[bool, str | None, str | None]:
    """Whether the row is labelled blind, and the initial text of its kind and note fields."""
    state, annotator = app.service.state, get_annotator()
    is_blind = row in app.service.overlap.find_rows(state, annotator)
    if undone := get_session().undone_entries.get(row):
        return is_blind, undone.subclass, undone.note
    own = [e for e in state.active_entries.get(row, []) if e.annotator_key == normalize_name(annotator)]
    current = None if is_blind else state.effective_entries.get(row)
    return is_blind, current.subclass if current else None, own[-1].note if own else None


def _read_answer(row: int) -> LabelEntry:
    """Only a rare row has a kind, so one that was typed for another row is kept in its note."""
    label, subclass, note = _LABELS[request.form["answer"]], get_text("kind"), get_text("note")
    _, default_subclass, default_note = _get_defaults(row)
    if not (app.service.state.labels.get(row) if label is None else label):
        is_stored = subclass == default_subclass and row not in get_session().undone_entries
        subclass, note = None, ": ".join(filter(None, (None if is_stored else subclass, note)))
    subclass, note = subclass or ("" if default_subclass else None), note or ("" if default_note else None)
    return LabelEntry(row, label, subclass, get_annotator() or None, note)


def _render_label_view(row: int | None) -> str:
    if row is not None:
        return render_row_view(row, "label", "label")
    app.prefetcher.wake_event.set()
    message = None
    if error := app.prefetcher.query_error:
        message = app.format_error(error)
    elif app.prefetcher.is_exhausted:
        message = "Every row has been offered, or is a copy of one that has."
    return render_view("notice.html", "label", message=message)


def render_row_view(row: int, next_view: str, route: str, alert: str = "") -> str:
    app.prefetcher.load_pool_changes()
    view = app.fetch_views([row])[row]
    audit = next((audit for audit in app.service.state.open_audits if row in audit.rows), None)
    values = {"row": row, "view": view, "audit": audit, "defaults": _get_defaults(row), "alert": alert}
    html = render_view("row.html", route, tab=next_view, **values)
    app.prefetcher.wake_event.set()
    return html


def _validate_row(row: int) -> None:
    app.prefetcher.load_pool_changes()
    if row >= app.table.n_rows:
        abort(404)


def _validate_answerable_row(row: int) -> None:
    """A row that the user names may have been chosen from an audit's errors."""
    _validate_row(row)
    if app.service.state.test_audits and not app.service.state.is_queried(row):
        raise InputError(
            f"Row {row} was not picked, and labelling it here could bias the audit. Use `learn`."
        )
