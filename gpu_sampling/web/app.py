"""The labelling server. Worker threads handle requests; the main thread loads the job, trains and queries."""

import logging
import secrets
import sys
import threading
import webbrowser
from collections.abc import Callable
from contextvars import copy_context

from flask import Flask
from waitress import create_server

from gpu_sampling.job.job import Job
from gpu_sampling.utils.errors import InputError, Option
from gpu_sampling.web.context import AppContext
from gpu_sampling.web.security import HOST, install_access_control
from gpu_sampling.web.views import blueprint  # the import registers every route

_THREAD_COUNT = 16  # so that requests blocked on a scan leave threads free for answers
_STARTUP_DELAY_SECONDS = 2.0  # no page is opened if loading the job fails within this time
_SWITCH_INTERVAL_SECONDS = 0.0002  # a request waits this long for the GIL after each I/O call during training


def create_app(context: AppContext, token: str) -> tuple[Flask, str]:
    """Return the application and its single-use ticket (see `install_access_control`)."""
    app = Flask(__package__)
    app.name = "page"  # the name of Flask's logger; the "gpu_sampling" logger omits tracebacks
    app.extensions["context"] = context
    app.register_blueprint(blueprint)
    return app, install_access_control(app, token)


def run_server(
    context: AppContext,
    open_job: Callable[[], Job],
    port: int,
    on_ready: Callable[[str], None],
    *,
    open_browser: bool,
) -> None:
    """Serve until interrupted. `on_ready` receives the page's URL. Port 0 selects any free port."""
    token = secrets.token_urlsafe(24)
    app, ticket = create_app(context, token)
    variables = copy_context()  # Waitress's threads would not inherit them, and one holds the Dask client
    try:
        server = create_server(
            lambda *args: variables.copy().run(app, *args), host=HOST, port=port, threads=_THREAD_COUNT
        )
    except OSError as error:
        problem = f"Port {port} cannot be used: {error.strerror}."
        raise InputError(f"{problem} Choose another with ", Option("port"), ".") from error
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    load_finished = threading.Event()

    def start_server() -> None:
        if not load_finished.wait(_STARTUP_DELAY_SECONDS) or context.is_loaded:
            url = f"http://{HOST}:{server.effective_port}/"
            threading.Thread(target=server.run, daemon=True).start()
            on_ready(f"{url}?token={token}")
            if open_browser:
                webbrowser.open(f"{url}?ticket={ticket}")

    threading.Thread(target=start_server, daemon=True).start()
    try:
        context.load_job(open_job)
    finally:
        load_finished.set()
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    context.prefetcher.run_forever()
