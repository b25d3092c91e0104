"""What all routes share. The page's script fetches each view as an HTML fragment and swaps it in."""

from datetime import timedelta
from functools import cache
from typing import Any, cast

from flask import Blueprint, Response, abort, after_this_request, current_app, request
from flask.typing import ResponseReturnValue
from jinja2 import ChoiceLoader, Environment, PackageLoader
from werkzeug.local import LocalProxy

from gpu_sampling.reports.html import get_template_environment
from gpu_sampling.utils.errors import DeviceError, InputError
from gpu_sampling.web.context import AppContext
from gpu_sampling.web.sessions import AnnotatorSession

_MAX_LENGTHS = {"name": 60, "word": 60, "kind": 100, "note": 2000, "instructions": 10_000}
_NAME_COOKIE, _DEFAULT_COOKIE = "gpu_sampling_name", "gpu_sampling_default_name"

blueprint = Blueprint("views", __name__)
app = cast(AppContext, LocalProxy(lambda: current_app.extensions["context"]))


@blueprint.before_request
def require_loaded_job() -> str | None:
    if app.is_loaded or request.endpoint in ("views.show_shell", "views.get_status"):
        return None
    return render_template("loading.html")


@blueprint.errorhandler(InputError)
@blueprint.errorhandler(DeviceError)
def handle_error(error: Exception) -> ResponseReturnValue:
    if request.method == "POST":  # the current view stays, so that its form input is not lost
        return app.format_error(error), 409, {"Content-Type": "text/plain; charset=utf-8"}
    return render_view("notice.html", request.path.strip("/"), message=app.format_error(error)), 409


def render_view(template: str, route: str, **values: Any) -> str:
    """Render a template that extends layout.html. `tab`, the active navigation tab, defaults to `route`."""
    values.setdefault("tab", route)
    values.update(app=app, route=route, state=app.service.state, class_names=get_class_names())
    values.update(session=get_session(), annotator=get_annotator(), max_lengths=_MAX_LENGTHS)
    return render_template(template, **values)


def render_template(template: str, **values: Any) -> str:
    return _get_environment().get_template(template).render(values).encode(errors="replace").decode()


@cache
def _get_environment() -> Environment:
    base = get_template_environment()
    assert base.loader is not None
    return base.overlay(loader=ChoiceLoader([PackageLoader("gpu_sampling.web"), base.loader]))


def get_session() -> AnnotatorSession:
    return app.service.sessions[request.args.get("session", "")]


def get_annotator() -> str:
    """The tab's name, or else its browser's. Cookies hold that, since they outlast a change of port."""
    session, default = get_session(), app.default_annotator
    if (name := request.args.get("name", session.annotator)) is None:
        name = request.cookies.get(_NAME_COOKIE, "")
        has_declined = request.cookies.get(_DEFAULT_COOKIE) == default and name != default
        if default and not has_declined and not app.is_default_claimed:
            name, app.is_default_claimed = default, True
    if name != session.annotator:
        session.annotator = name

        @after_this_request
        def store_name(response: Response) -> Response:
            for key, value in ((_NAME_COOKIE, name), (_DEFAULT_COOKIE, default)):
                response.set_cookie(key, value, timedelta(days=365), httponly=True, samesite="Strict")
            return response

    return name.strip()


def get_class_names() -> tuple[str, str]:
    return app.job_context.store.read_sheet_metadata().class_names or ("rare", "normal")


def get_text(field: str, field_type: str | None = None) -> str | None:
    text, max_length = (
        request.form.get(field, "").replace("\r\n", "\n").strip(),
        _MAX_LENGTHS[field_type or field],
    )
    if len(text) > max_length:
        raise InputError(f"The {field_type or field} may have {max_length:,} characters at most.")
    return text or None


def is_edited(field: str) -> bool:
    """An unedited field of a settings form may be older than a colleague's change, so it is ignored."""
    return field in request.form and field not in request.form.getlist("unedited")


def get_indices(field: str, stop: int) -> list[int]:
    indices = request.form.getlist(field, int)
    return indices if all(0 <= index < stop for index in indices) else abort(400)
