"""Tables, outputs and detectors in object storage."""

import gzip
import io
import json
import logging
import lzma
import pickle
import signal
import socket
import threading
import time
import traceback
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import numpy as np
import pandas as pd
import pytest

import gpu_sampling as gs
from gpu_sampling.cli import main
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.io.writers import write_rows
from gpu_sampling.preprocessing.inputs import open_table
from gpu_sampling.utils import object_storage
from gpu_sampling.utils.atomic import write_atomically
from gpu_sampling.utils.errors import TableChangedError
from gpu_sampling.utils.object_storage import format_uri, to_path
from gpu_sampling.utils.temporary import get_process_directory

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 3)).round(3), columns=["a", "b", "c"])
LABELS = (FRAME["a"] > 1.3).to_numpy(int)
PASSWORD = "pass/word+of-the-uri"
ENCODERS = {
    "csv": lambda frame, file: frame.to_csv(file, index=False),
    "data": lambda frame, file: frame.to_csv(file, index=False),
    "csv.gz": lambda frame, file: file.write(gzip.compress(encode_frame(frame, "csv"))),
    "csv.xz": lambda frame, file: file.write(lzma.compress(encode_frame(frame, "csv"))),
    "csv.zip": lambda frame, file: frame.to_csv(file, index=False, compression="zip"),
    "jsonl": lambda frame, file: frame.to_json(file, orient="records", lines=True),
    "feather": lambda frame, file: frame.to_feather(file),
    "xlsx": lambda frame, file: frame.to_excel(file, index=False),
    "npy": lambda frame, file: np.save(file, frame.to_numpy()),
    "parquet": lambda frame, file: frame.to_parquet(file, index=False, compression=None),
}


def encode_frame(frame=FRAME, suffix="parquet"):
    ENCODERS[suffix](frame, file := io.BytesIO())
    return file.getvalue()


def read_frame(data):
    table = open_table(data, ReadOptions())
    return table.take_cells(np.arange(table.n_rows)).to_pandas()


def run_command(*args, exit_code=0):
    assert main(list(map(str, args))) == exit_code


def put_partitions(bucket, count):
    for index, rows in enumerate(np.array_split(np.arange(len(FRAME)), count)):
        bucket.put_object(f"pool/day={index}/part.parquet", encode_frame(FRAME.iloc[rows]))
    return f"{bucket.uri}/pool/"


@pytest.fixture
def table_uri(bucket):
    return bucket.put_object("tables/pool.parquet", encode_frame())


@pytest.fixture(scope="module")
def detector():
    job = gs.Job(FRAME, random_state=0)
    job.learn(range(200), LABELS[:200])
    return job.detector


@pytest.fixture
def advance_clock(monkeypatch):
    def advance_clock(seconds):
        monkeypatch.setattr(object_storage, "time", SimpleNamespace(time=lambda: time.time() + seconds))

    return advance_clock


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("s3://bucket/prefix/", "s3://bucket/prefix"),
        (Path("s3://bucket/key"), "s3://bucket/key"),
        ("s3://bucket/a@b/time=10%3A00/why?.csv", "s3://bucket/a@b/time=10%3A00/why?.csv"),
        ("s3://id:se/cr@et@parsed/a@b", "s3://parsed/a@b"),
        ("s3://parsed/key?session_token=secret&region=eu-west-1", "s3://parsed/key?region=eu-west-1"),
        ("s3://parsed/key?endpoint_override=http://id:secret@127.0.0.1", "s3://parsed/key"),
        ("s3://parsed/key?X-Amz-Signature=secret", "s3://parsed/key"),
        ("s3://me@example.org:secret@parsed/key", "s3://parsed/key"),
        ("gs://anonymous@bucket/key", "gs://anonymous@bucket/key"),
        ("abfs://box@account/key?sv=2024&sig=secret&enable_tls=0", "abfs://box@account/key?enable_tls=0"),
    ],
)
def test_formatted_uri_has_options_and_no_credentials(uri, expected):
    assert format_uri(to_path(uri)) == expected


@pytest.mark.parametrize("suffix", ENCODERS)
def test_object_reads_like_local_file(bucket, suffix):
    Path(name := f"pool.{suffix}").write_bytes(content := encode_frame(FRAME, suffix))
    assert read_frame(bucket.put_object(name, content)).equals(read_frame(name))


@pytest.mark.parametrize(
    "pattern", ["pool", "pool/", "pool/*", "pool/*/*.parquet", "**/*.parquet", "pool/day=a b/*", "pool/d*/2"]
)
def test_prefix_and_glob_read_like_local_directory(bucket, pattern):
    keys = ["day=10%3A00/2.parquet", "day=10%3A00/10.parquet", "day=a b/1.parquet", "day=9/2", "_SUCCESS"]
    for index, key in enumerate(f"pool/{key}" for key in keys):
        Path(key).parent.mkdir(parents=True, exist_ok=True)
        Path(key).write_bytes(content := encode_frame(FRAME[index::4]))
        bucket.put_object(key, content)
    bucket.put_object("pool/", b"")
    assert read_frame(f"{bucket.uri}/{pattern}").equals(read_frame(pattern))


def test_delta_table_reads_only_live_objects(bucket):
    for version, name in enumerate(["old.parquet", "new.parquet"]):
        actions = [{"remove": {"path": "old.parquet"}}] * version + [{"add": {"path": name}}]
        bucket.put_object(f"delta/_delta_log/{version:020}.json", "\n".join(map(json.dumps, actions)))
        bucket.put_object(f"delta/{name}", encode_frame(FRAME[version::2]))
        assert read_frame(f"{bucket.uri}/delta")["a"].tolist() == FRAME["a"][version::2].tolist()


@pytest.mark.parametrize("key", ["large.parquet", "000000_0"])
def test_parquet_column_is_read_with_ranged_requests(bucket, server, key):
    content = encode_frame(pd.DataFrame(np.random.default_rng(0).random((20_000, 10))).rename(columns=str))
    (span,) = open_table(bucket.put_object(key, content), ReadOptions()).spans
    list(span.row_group.read_chunks([0]))
    ranges = [r.range.ranges[0] for r in server.requests if r.method == "GET" and r.path.endswith(key)]
    assert sum(stop - start for start, stop in ranges) < len(content) / 4


def test_resumed_job_does_not_download_csv_again(bucket, server):
    content = encode_frame(pd.concat([FRAME] * 150), "csv")
    assert len(content) > 1 << 20  # a local file of this size is mapped
    gs.Job(bucket.put_object("pool.csv", content), directory="job")
    server.requests.clear()
    gs.Job(directory="job").pick(5)
    assert not [r for r in server.requests if r.method == "GET" and r.path.endswith("pool.csv")]


def test_download_is_deleted_after_parsing(bucket):
    expected = set(get_process_directory().iterdir())
    read_frame(bucket.put_object("pool.csv", encode_frame(FRAME, "csv")))
    assert set(get_process_directory().iterdir()) == expected


@pytest.mark.parametrize("pattern", ["", "*/*.parquet"])
def test_change_check_of_many_objects_is_one_listing(bucket, server, advance_clock, pattern):
    uri = put_partitions(bucket, 12) + pattern
    advance_clock(1000)
    check_unchanged = gs.Job(uri)._context.change_detector.check_unchanged
    server.requests.clear()
    check_unchanged()
    assert len(server.requests) == 1


@pytest.mark.parametrize("pattern", ["", "*/*.parquet"])
def test_resuming_makes_three_requests_per_object(bucket, server, advance_clock, pattern):
    gs.Job(put_partitions(bucket, 12) + pattern, directory="job")
    advance_clock(1000)
    object_storage._open_file_system.cache_clear()
    server.requests.clear()
    gs.Job(directory="job")
    assert len(server.requests) <= 3 * 12 + 12


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("is_resumed", [False, True])
def test_rewrite_with_same_size_and_time_raises(bucket, monkeypatch, suffix, is_resumed):
    from moto.s3 import models

    now = models.utcnow()
    monkeypatch.setattr(models, "utcnow", lambda: now)
    monkeypatch.setattr(object_storage, "time", SimpleNamespace(time=lambda: 1e-3 + now.timestamp()))
    original, changed = encode_frame(FRAME, suffix), encode_frame(FRAME.iloc[[1, 0, *range(2, 400)]], suffix)
    assert len(changed) == len(original)
    job = gs.Job(bucket.put_object(f"pool.{suffix}", original), directory="job")
    job.pick(5)
    bucket.put_object(f"pool.{suffix}", changed)
    with pytest.raises(TableChangedError, match=f"{bucket.uri}/pool.{suffix}"):
        gs.Job(directory="job") if is_resumed else job.pick(5)


def test_rewrite_with_same_size_invalidates_cached_etag(bucket, table_uri, monkeypatch, advance_clock):
    from moto.s3 import models

    advance_clock(1000)
    job, later = gs.Job(table_uri, directory="job"), models.utcnow() + timedelta(seconds=1)
    monkeypatch.setattr(models, "utcnow", lambda: later)
    bucket.put_object("tables/pool.parquet", encode_frame(FRAME.iloc[[1, 0, *range(2, 400)]]))
    with pytest.raises(TableChangedError):
        job.pick(5)


def test_identical_upload_is_not_a_change(bucket, table_uri):
    job = gs.Job(table_uri, directory="job")
    bucket.put_object("tables/pool.parquet", encode_frame())
    assert len(job.pick(5)) == 5


def test_new_object_in_prefix_raises(bucket, table_uri):
    gs.Job(f"{bucket.uri}/tables", directory="job")
    bucket.put_object("tables/other.parquet", encode_frame())
    with pytest.raises(TableChangedError, match="had 1 files and now has 2"):
        gs.Job(directory="job")


def test_pickled_row_group_notices_change(bucket, table_uri):
    pickled = pickle.dumps(open_table(table_uri, ReadOptions()).spans[0].row_group)
    bucket.put_object("tables/pool.parquet", encode_frame(FRAME[::-1]))
    with pytest.raises(TableChangedError):
        list(pickle.loads(pickled).read_chunks([0]))


def test_add_takes_new_object_of_pool_prefix(bucket, table_uri):
    gs.Job(f"{bucket.uri}/tables", directory="job").learn(range(200), LABELS[:200])
    run_command("add", bucket.put_object("tables/new.parquet", encode_frame(FRAME + 0.01)), "--job", "job")
    assert gs.Job(directory="job")._context.pool.n_rows == 2 * len(FRAME)


def test_add_refuses_copy_of_pool_object(bucket, table_uri):
    job = gs.Job(table_uri, directory="job")
    job.learn(range(200), LABELS[:200])
    with pytest.raises(gs.InputError, match="already"):
        job.add(bucket.put_object("copy.parquet", encode_frame()))


def test_detector_scores_uri_like_frame(detector, table_uri):
    np.testing.assert_array_equal(detector.decision_function(table_uri), detector.decision_function(FRAME))


def test_saved_detector_loads_from_uri(detector, bucket):
    detector.save(uri := f"{bucket.uri}/models/detector.npz")
    detector.save(uri)
    np.testing.assert_array_equal(gs.load(uri).decision_function(FRAME), detector.decision_function(FRAME))


def test_detector_does_not_replace_foreign_object(detector, table_uri):
    with pytest.raises(gs.InputError, match="is not a detector"):
        detector.save(table_uri)


@pytest.mark.parametrize("name", ["scores.csv", "scores.csv.gz", "scores.parquet"])
def test_score_output_equals_local_output(detector, bucket, table_uri, name):
    detector.save(detector_uri := f"{bucket.uri}/detector.npz")
    for output in (name, f"{bucket.uri}/out/{name}"):
        run_command("score", detector_uri, table_uri, "-o", output)
    assert bucket.get_object(f"out/{name}") == Path(name).read_bytes()


def test_simulate_reads_and_writes_uris(bucket):
    uri = bucket.put_object("labelled.parquet", encode_frame(FRAME.assign(y=LABELS)))
    run_command("simulate", uri, "--label", "y", "--budget", 40, "--runs", 1, "-o", f"{bucket.uri}/plot.png")
    assert bucket.get_object("plot.png").startswith(b"\x89PNG")


def test_dask_workers_read_objects_with_uri_credentials(detector, bucket, server):
    distributed = pytest.importorskip("distributed")
    uri = put_partitions(bucket, 3).replace("//", f"//worker:{PASSWORD}@")
    detector.save("detector.npz")
    run_command("score", "detector.npz", uri, "-o", "expected.csv")
    server.should_deny = lambda request: "Credential=worker/" not in request.headers["Authorization"]
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        scheduler = ["--scheduler", cluster.scheduler_address]
        run_command("score", "detector.npz", uri, "-o", f"{bucket.uri}/scores.csv", *scheduler)
    server.should_deny = lambda request: False
    assert bucket.get_object("scores.csv") == Path("expected.csv").read_bytes()


@pytest.mark.parametrize(
    ("key", "flags", "message"),
    [
        ("tables/pool.parquet", ["--force"], "is an input"),
        ("tables/sample.csv", ["--force"], "would become part of the pool"),
        ("tables", ["--force"], "is not a regular file"),
        ("foreign.csv", [], "is not overwritten"),
    ],
)
def test_overwrite_policy_refuses_output(bucket, table_uri, capsys, key, flags, message):
    bucket.put_object("foreign.csv", b"a\n1\n")
    run_command("sample", f"{bucket.uri}/tables", "-n", 5, "-o", f"{bucket.uri}/{key}", *flags, exit_code=2)
    assert message in capsys.readouterr().err


def test_force_replaces_foreign_object_and_own_output_needs_none(bucket, table_uri):
    output = bucket.put_object("sample.csv", b"a\n1\n")
    run_command("sample", table_uri, "-n", 5, "-o", output, "--force")
    run_command("sample", table_uri, "-n", 7, "-o", output)
    assert len(read_frame(output)) == 7


def test_failed_computation_leaves_no_object(bucket):
    def iter_batches():
        yield {"row": np.arange(3)}, None
        raise MemoryError

    with pytest.raises(MemoryError):
        write_rows(f"{bucket.uri}/rows.csv", iter_batches())
    assert bucket.list_keys() == []


@pytest.mark.parametrize("failed_part", ["1", "2", "3"])
def test_failed_upload_keeps_previous_object(bucket, server, monkeypatch, failed_part):
    monkeypatch.setattr(object_storage, "_TRANSFER_BYTES", 11 << 20)
    uri = bucket.put_object("large.csv", b"previous")
    server.should_deny = lambda request: request.args.get("partNumber") == failed_part
    with pytest.raises(gs.InputError, match="denied"), write_atomically(uri) as temporary_path:
        temporary_path.write_bytes(bytes(23 << 20))
    assert bucket.get_object("large.csv") == b"previous"


@pytest.mark.usefixtures("interruptible")
def test_interrupt_does_not_truncate_upload(bucket, server, monkeypatch):
    def interrupt_first_part(request):
        if request.args.get("partNumber") == "1":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    monkeypatch.setattr(object_storage, "_TRANSFER_BYTES", 10 << 20)
    server.should_deny = interrupt_first_part
    with pytest.raises(KeyboardInterrupt), write_atomically(f"{bucket.uri}/large.csv") as temporary_path:
        temporary_path.write_bytes(bytes(11 << 20))
    assert len(bucket.get_object("large.csv")) == 11 << 20


@pytest.mark.parametrize("directory", ["s3://bucket/job", Path("s3://bucket/job"), "ftp://127.0.0.1/job"])
def test_uri_as_job_directory_is_refused(directory):
    with pytest.raises(gs.InputError, match=r"local.*s3://bucket/job|scheme ftp://"):
        gs.Job(FRAME, directory=directory)
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("s3://no-bucket/pool.csv", "The bucket s3://no-bucket does not exist"),
        ("s3://no-bucket/*.csv", "The bucket s3://no-bucket does not exist"),
        ("{}/missing.csv", "/missing.csv does not exist"),
        ("{}/missing/*.csv", r"/missing/\*.csv does not exist"),
        ("ftp://127.0.0.1/pool.csv", "scheme ftp:// is not supported"),
    ],
)
def test_error_names_missing_location(bucket, template, message):
    with pytest.raises(gs.InputError, match=message):
        gs.Job(template.format(bucket.uri))


def test_missing_detector_raises(bucket):
    with pytest.raises(gs.InputError, match=r"detector\.npz: No such object"):
        gs.load(f"{bucket.uri}/detector.npz")


def test_missing_output_bucket_raises(table_uri, capsys):
    run_command("sample", table_uri, "-n", 5, "-o", "s3://no-bucket/sample.csv", exit_code=2)
    assert "The bucket s3://no-bucket does not exist" in capsys.readouterr().err


def test_unreachable_endpoint_raises(monkeypatch):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed_port.getsockname()[1]}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        with pytest.raises(gs.InputError, match="endpoint is unreachable"):
            gs.Job("s3://bucket/pool.csv")


def test_object_is_readable_without_list_permission(bucket, server):
    uris = [bucket.put_object(f"pool/{index}.parquet", encode_frame(FRAME[index::2])) for index in range(2)]
    server.should_deny = lambda request: not request.path.endswith(".parquet")
    assert len(read_frame(uris)) == len(FRAME)


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_denied_access_raises_without_session_token(bucket, server, monkeypatch, method, suffix):
    uri = bucket.put_object(f"pool.{suffix}", encode_frame(FRAME, suffix))
    monkeypatch.setenv("AWS_SESSION_TOKEN", PASSWORD)
    server.should_deny = lambda request: request.method == method
    with pytest.raises(gs.InputError, match=f"Access to {uri} is denied") as caught:
        gs.Job(uri)
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "template",
    ["s3://id:{}@no-bucket/a", "s3://id:{}@bad host/a", "s3://b/a?token={}", "ftp://id:{}@127.0.0.1/a"],
)
@pytest.mark.parametrize("function", [gs.Job, gs.load, lambda uri: gs.Job(FRAME, directory=uri)])
def test_traceback_has_no_password(template, function):
    with pytest.raises(gs.InputError) as caught:
        function(template.format(PASSWORD))
    assert "of-the-uri" not in "".join(traceback.format_exception(caught.value))


def test_rejected_uri_credentials_are_not_reused(server, table_uri):
    server.should_deny = lambda request: "Credential=wrong/" in request.headers["Authorization"]
    with pytest.raises(gs.InputError, match="denied"):
        gs.Job(table_uri.replace("//", "//wrong:password@"))
    assert len(read_frame(table_uri)) == len(FRAME)


def test_workflow_stores_and_prints_no_credentials(bucket, server, monkeypatch, capsys):
    def make_uri(key):
        options = f"endpoint_override={server.url}&region=us-east-1"
        return f"s3://id:{quote(PASSWORD, '')}@{bucket.name}/{key}?{options}"

    put_partitions(bucket, 2)
    run_command("pick", make_uri("pool"), "--job", "job", "--format", "csv", "--seed", 0)
    sheet = pd.read_csv("job/sheet-01.csv")
    sheet["label"] = np.where(sheet["a"] > 1, "yes", "no")
    bucket.put_object("sheet.csv", encode_frame(sheet, "csv"))
    run_command("learn", make_uri("sheet.csv"), "--job", "job")
    run_command("report", "--job", "job")
    run_command("score", "job/detector.npz", make_uri("pool"), f"--output={make_uri('scores.csv')}")
    run_command("report", make_uri("unexpected"), "--job", "job", exit_code=2)
    contents = [path.read_bytes() for path in Path("job").rglob("*") if path.is_file()]
    contents += [text.encode() for text in capsys.readouterr()]
    assert not [text for text in contents if b"of-the-uri" in text or b"secret+key" in text]


def test_resumed_job_uses_endpoint_of_uri(server, table_uri, monkeypatch):
    gs.Job(f"{table_uri}?endpoint_override={server.url}&region=us-east-1", directory="job")
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed_port.getsockname()[1]}")
        assert len(gs.Job(directory="job").pick(5)) == 5


def test_suspects_name_objects_relative_to_prefix(bucket):
    gs.Job(put_partitions(bucket, 2), directory="job").learn(range(200), LABELS[:200])
    run_command("report", "--job", "job")
    assert set(pd.read_csv("job/suspects.csv")["file"]) <= {"day=0/part.parquet", "day=1/part.parquet"}


def test_job_directory_is_private(table_uri):
    gs.Job(table_uri, directory="job")
    assert Path("job").stat().st_mode & 0o077 == 0


def test_onnx_model_is_written_to_a_uri(onnx_runtime, bucket):
    job = gs.Job(FRAME, random_state=0)
    job.learn(range(100), LABELS[:100])
    job.export_onnx(f"{bucket.uri}/detector.onnx")
    session = onnx_runtime.InferenceSession(bucket.get_object("detector.onnx"))
    assert [item.name for item in session.get_inputs()] == list(FRAME)
