"""Access control. The page shows private data, so requests must be same-origin and carry the token."""

import secrets

from flask import Flask, Response, abort, redirect, request
from werkzeug import Response as BaseResponse

HOST = "127.0.0.1"
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def install_access_control(app: Flask, token: str) -> str:
    """Require `token` in every request's query. A cookie would be sent to every port of the host.

    Returns a single-use ticket that redirects to the token. The browser is launched with the ticket,
    because other users of the machine can read its command line.
    """
    ticket = secrets.token_urlsafe(24)
    tickets = {ticket: token}
    # Any port is allowed, since a tunnel may change it. Other host names are rejected (DNS rebinding).
    app.config.update(TRUSTED_HOSTS=[HOST, "localhost"], MAX_CONTENT_LENGTH=1 << 20)

    @app.before_request
    def check_request() -> BaseResponse | None:
        origin = f"http://{request.host}"
        is_cross_origin = request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")
        is_navigation = request.path == "/" and request.headers.get("Sec-Fetch-Dest") == "document"
        if request.headers.get("Origin", origin) != origin or (is_cross_origin and not is_navigation):
            abort(403, "Other sites cannot use this page.")
        if tickets.pop(request.args.get("ticket", ""), None):
            return redirect(f"/?token={token}")
        if not secrets.compare_digest(request.args.get("token", "").encode(), token.encode()):
            abort(403, "Open the whole address that the command printed, token included.")
        return None

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        if request.endpoint == "static" and response.status_code == 200:  # Windows's registry may be wrong
            response.mimetype = "text/css" if request.path.endswith(".css") else "text/javascript"
        return response

    return ticket
