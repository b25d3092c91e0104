"""Clients of the labelling page, with and without a browser, and a runner of the `label` command."""

import html
import re
import subprocess
import sys
from contextlib import contextmanager

from cli_tools import IS_RARE
from playwright.sync_api import expect

TOKEN = "the-token"
DEBOUNCE_MS = 150


class PageClient:
    """Sends the requests that page.js would. `text` is the current view.

    With `prefetch`, the prefetcher runs before each request, in place of its background thread.
    """

    def __init__(self, app, annotator="", prefetch=True):
        self.client, self.context = app.test_client(), app.extensions["context"]
        self.query = f"token={TOKEN}&session={id(self)}&name={annotator}"
        self.prefetch = prefetch

    def send_request(self, path, form=None):
        if self.prefetch:
            self.context.prefetcher.refill_queue()
        separator = "&" if "?" in path else "?"
        url = f"/{path}{separator}{self.query}"
        return self.client.get(url) if form is None else self.client.post(url, data=form)

    def load_view(self, path, form=None):
        response = self.send_request(path, form)
        assert response.status_code == 200, response.text
        self.text = response.text
        return self

    def expect_error(self, path, form=None):
        response = self.send_request(path, form)
        assert response.status_code == 409
        return html.unescape(response.text)

    @property
    def row(self):
        match = re.search(r'data-row="(\d+)"', self.text)
        return int(match[1]) if match else None

    def build_request(self, answer=None, **fields):
        """Return the path and form that submit `answer`, by default the true label."""
        hidden_fields = dict(re.findall(r'type="hidden" name="(\w+)"(?: value="(\w*)")?', self.text))
        answer = answer or ("rare" if IS_RARE[self.row] else "normal")
        return f"row/{self.row}", hidden_fields | fields | {"answer": answer}

    def answer_row(self, answer=None, **fields):
        row = self.row
        self.load_view(*self.build_request(answer, **fields))
        return row

    def label_rows(self, n_rows):
        return [self.answer_row() for _ in range(n_rows)]

    def undo_answer(self):
        return self.load_view(re.search(r'action="(undo/[^"]+)"', self.text)[1], {})


@contextmanager
def start_server(*arguments, browser=False):
    """Yield the process and the URL that it printed."""
    command = [sys.executable, "-m", "gpu_sampling", "label", "--job", "job", *arguments]
    if not browser:
        command.append("--no-browser")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


def get_displayed_row(page):
    return int(page.locator("#row").get_attribute("data-row"))


def press_key(page, key=None):
    """Press `key`, by default the true label's. Return the row that it removed from the view."""
    row = get_displayed_row(page)
    page.wait_for_timeout(DEBOUNCE_MS)
    if key is None:
        key = "r" if IS_RARE[row] else "n"
    page.keyboard.press(key)
    expect(page.locator(f'[data-row="{row}"]')).to_have_count(0)
    return row


def delay_responses(page, delay_ms=400):
    """Add latency to every request of the page's script."""
    page.evaluate(
        """(delay) => {
          const send = fetch;
          window.fetch = (...args) => send(...args).then((response) => new Promise(
            (resolve) => setTimeout(resolve, delay, response)));
        }""",
        delay_ms,
    )
