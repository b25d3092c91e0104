"""An S3 server on 127.0.0.1, with dummy credentials and no metadata lookups."""

import itertools
import logging
import os
import threading

import pytest

ACCESS_KEY, SECRET_KEY = "dummy-access-key", "dummy/secret+key"
_bucket_numbers = itertools.count()


class Server:
    """Serves moto, records the requests, and refuses those for which `should_deny` returns True."""

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        self.requests, self.should_deny = [], lambda request: False
        self._application = DomainDispatcherApplication(create_backend_app)
        self.http_server = make_server("127.0.0.1", 0, self._handle_request, threaded=True)
        self.url = f"http://127.0.0.1:{self.http_server.server_port}"

    def _handle_request(self, environ, start_response):
        from werkzeug import Request, Response

        self.requests.append(request := Request(environ))
        if not self.should_deny(request):
            return self._application(environ, start_response)
        request.get_data()
        message = f"Invalid token {request.headers.get('X-Amz-Security-Token')}"
        body = f"<Error><Code>AccessDenied</Code><Message>{message}</Message></Error>"
        return Response(body, 403, content_type="application/xml")(environ, start_response)


class Bucket:
    def __init__(self, server):
        import boto3

        self.name = f"bucket-{next(_bucket_numbers)}"
        self.uri = f"s3://{self.name}"
        self.client = boto3.Session(ACCESS_KEY, SECRET_KEY).client("s3", "us-east-1", endpoint_url=server.url)
        self.client.create_bucket(Bucket=self.name)

    def put_object(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)
        return f"{self.uri}/{key}"

    def get_object(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def list_keys(self):
        return [entry["Key"] for entry in self.client.list_objects_v2(Bucket=self.name).get("Contents", [])]


@pytest.fixture(scope="session")
def running_server():
    if os.environ.get("CI") != "true":
        pytest.importorskip("moto.server")
    server = Server()
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    threading.Thread(target=server.http_server.serve_forever, daemon=True).start()
    yield server
    server.http_server.shutdown()


@pytest.fixture(autouse=True)
def server(running_server, monkeypatch, tmp_path):
    """The environment points at the server, and the working directory is empty."""
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    variables = {
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": running_server.url,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    running_server.should_deny = lambda request: False
    return running_server


@pytest.fixture
def bucket(server):
    return Bucket(server)
