import os
import shutil
import threading
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from cli_tools import HEADER, make_table_rows, write_csv
from page_tools import TOKEN, PageClient
from playwright.sync_api import expect, sync_playwright
from werkzeug.serving import make_server

import gpu_sampling as gs
from gpu_sampling.web import sessions
from gpu_sampling.web.app import create_app
from gpu_sampling.web.context import AppContext

TIMEOUT_MS = 120_000  # long enough for a loaded machine


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv("parts.csv", [HEADER, *make_table_rows()])


@pytest.fixture
def make_app(monkeypatch):
    """A factory of applications that create or open the job in the directory `job`."""
    monkeypatch.setattr(sessions, "LEASE_TIMEOUT_SECONDS", 3600)  # no script renews the leases

    def make_app(table="parts.csv"):
        context = AppContext()
        context.load_job(lambda: gs.Job(table, directory="job", random_state=0))
        return create_app(context, TOKEN)[0]

    return make_app


@pytest.fixture
def app(make_app):
    return make_app()


@pytest.fixture
def client(app):
    """The client of the annotator Ada, on the labelling view."""
    return PageClient(app, "Ada").load_view("label")


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        if os.environ.get("CI") == "true":
            pytest.fail("Chromium is not installed")
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def open_tab(browser):
    """Open a tab, by default in a new profile. A script error or a request to another host fails the test."""
    pages, errors = [], []

    def open_tab(url, profile=None):
        page = (profile or browser.new_context(viewport={"width": 1280, "height": 680})).new_page()
        page.set_default_timeout(TIMEOUT_MS)

        def check_console_message(message):
            if "Security Policy" in message.text:
                errors.append(message.text)

        def check_request(request):
            if urlsplit(url).netloc not in request.url:
                errors.append(request.url)

        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", check_console_message)
        page.on("request", check_request)
        page.goto(url)
        pages.append(page)
        return page

    yield open_tab
    for page in pages:
        page.context.close()
    assert not errors


@pytest.fixture
def serve_job(working_directory):
    """A factory of URLs. It serves the job in `job` from threads, which start faster than the command."""
    servers = []

    def serve_job(table="parts.csv", annotator=""):
        context = AppContext(annotator)
        context.load_job(lambda: gs.Job(table, directory=Path("job").resolve(), random_state=0))
        server = make_server("127.0.0.1", 0, create_app(context, TOKEN)[0], threaded=True)
        servers.append(server)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        threading.Thread(target=context.prefetcher.run_forever, daemon=True).start()
        return f"http://127.0.0.1:{server.port}/?token={TOKEN}"

    yield serve_job
    for server in servers:
        server.shutdown()
