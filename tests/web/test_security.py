"""Access control of the labelling server."""

import re
import signal
import socket
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

import pytest
from page_tools import TOKEN, start_server

from gpu_sampling.cli import main
from gpu_sampling.web.app import create_app
from gpu_sampling.web.context import AppContext

TCP_LISTEN = "0A"  # the state of a listening socket in /proc/net/tcp


def test_every_route_requires_token(app):
    client, before = app.test_client(), Path("job/job.json").read_bytes()
    paths = [re.sub(r"<.*>", "3", rule.rule) for rule in app.url_map.iter_rules()]
    for path in [*paths, "/static/page.js"]:
        for query in ("", "?token=", f"?token={TOKEN}x", "?token=é", "?ticket="):
            for send in (client.get, client.post):
                assert send(path + query).status_code == 403
    assert len(paths) > 10
    assert Path("job/job.json").read_bytes() == before


@pytest.mark.parametrize(
    ("headers", "is_allowed"),
    [
        ({"Host": "127.0.0.1:8000", "Origin": "http://127.0.0.1:8000"}, True),
        (
            {"Host": "localhost:9123", "Origin": "http://localhost:9123", "Sec-Fetch-Site": "same-origin"},
            True,
        ),
        ({"Host": "rebound.example:8000", "Origin": "http://rebound.example:8000"}, False),
        ({"Host": "localhost.example"}, False),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8001"}, False),
        ({"Origin": "https://other.example"}, False),
        ({"Origin": "null"}, False),
        ({"Sec-Fetch-Site": "same-site"}, False),
    ],
)
def test_only_same_origin_loopback_requests_are_accepted(app, headers, is_allowed):
    response = app.test_client().post(f"/row/3?token={TOKEN}", data={"answer": "rare"}, headers=headers)
    assert response.status_code in ((200,) if is_allowed else (400, 403))
    assert Path("job/labels.csv").exists() == is_allowed


def test_cross_site_link_is_allowed_but_framing_and_caching_are_not():
    client = create_app(AppContext(), TOKEN)[0].test_client()
    navigation_headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    response = client.get(f"/?token={TOKEN}", headers=navigation_headers)
    assert response.status_code == 200
    assert response.headers["Cache-Control"] == "no-store"
    iframe_headers = navigation_headers | {"Sec-Fetch-Dest": "iframe"}
    assert client.get(f"/?token={TOKEN}", headers=iframe_headers).status_code == 403


def test_ticket_is_single_use():
    app, ticket = create_app(AppContext(), TOKEN)
    first, second = (app.test_client().get(f"/?ticket={ticket}") for _ in range(2))
    assert first.location == f"/?token={TOKEN}"
    assert second.status_code == 403


@pytest.mark.parametrize(("name", "expected"), [("page.js", "text/javascript"), ("page.css", "text/css")])
def test_static_file_type_ignores_system_registry(app, monkeypatch, name, expected):
    monkeypatch.setattr("mimetypes.guess_type", lambda *_, **__: ("text/plain", None))
    with app.test_client().get(f"/static/{name}?token={TOKEN}") as response:
        assert response.mimetype == expected


@pytest.mark.skipif(not Path("/proc/net/tcp").exists(), reason="requires /proc/net/tcp")
def test_server_prints_url_and_listens_only_on_loopback(monkeypatch):
    monkeypatch.setenv("BROWSER", "echo")
    with start_server("parts.csv", browser=True) as (process, url):
        assert re.fullmatch(r"http://127\.0\.0\.1:\d+/\?token=[\w-]{32}", url)
        browser_url = process.stdout.readline().strip()
        with build_opener(ProxyHandler({})).open(browser_url) as response:
            assert "token" not in browser_url
            assert response.url == url
            assert b"page.js" in response.read()
        sockets = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
        port = f":{urlsplit(url).port:04X}"
        listening = [address for _, address, _, state, *_ in sockets if state == TCP_LISTEN]
        assert [address for address in listening if address.endswith(port)] == [f"0100007F{port}"]
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 143
        assert not process.stdout.read()


def test_invalid_arguments_fail_before_url_is_printed(capsys):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        port = str(occupied_socket.getsockname()[1])
        for arguments, expected_message in (
            (["parts.csv", "--port", port], "Choose another with --port"),
            (["parts.csv", "--port", "70000"], "65535"),
            (["absent.csv"], "absent.csv"),
            ([], "There is no job"),
        ):
            assert main(["label", *arguments, "--job", "job", "--no-browser"]) == 2
            out, err = capsys.readouterr()
            assert expected_message in err
            assert not out
