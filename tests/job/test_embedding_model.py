"""`embedding_model`, with a fake model. test_real_embedding_models.py has the real ones."""

import pickle
import shutil
import stat
import sys

import numpy as np
import pandas as pd
import pytest
from embedding_tools import (
    COMMIT,
    DIMENSION,
    MODEL,
    UNSEEN_SYNONYMS,
    install_fake_model,
    make_tickets,
    reset_process_caches,
)
from scipy import sparse

import gpu_sampling as gs
from gpu_sampling.job.job import get_context
from gpu_sampling.preprocessing import text_embedding, text_embedding_columns

TICKETS, Y = make_tickets()
NEW_TICKETS, NEW_Y = make_tickets(100, seed=1, synonyms=UNSEEN_SYNONYMS)


@pytest.fixture
def model(monkeypatch):
    return install_fake_model(monkeypatch)


@pytest.fixture
def model_directory(tmp_path):
    (directory := tmp_path / "model").mkdir()
    (directory / "modules.json").write_text("[]")
    (directory / "model.safetensors").write_text("weights")
    return directory


@pytest.fixture
def table(tmp_path):
    TICKETS.to_csv(path := tmp_path / "tickets.csv", index=False)
    return path


@pytest.fixture
def detector_path(model, tmp_path, monkeypatch):
    train_job().detector.save(path := tmp_path / "detector.npz")
    reset_process_caches(monkeypatch)
    model.texts.clear()
    model.loaded_models.clear()
    return path


def train_job(X=TICKETS, **settings):
    job = gs.Job(X, random_state=0, **{"embedding_model": MODEL} | settings)
    job.learn(range(120), Y[:120])
    return job


def ranks_synonyms_first(detector):
    scores = detector.decision_function(NEW_TICKETS)
    return scores[NEW_Y].min() > scores[~NEW_Y].max()


def read_vectors(job):
    pool = get_context(job).pool
    return pool.take_rows(np.arange(pool.n_rows)).dense[:, -DIMENSION:]


def list_segments(directory):
    return sorted(directory.glob("cache/embeddings_*"))


def test_detector_ranks_unseen_synonyms_first(model):
    assert ranks_synonyms_first(train_job().detector)


def test_rows_get_their_own_vectors_across_blocks_and_segments(model, set_block_size, monkeypatch):
    set_block_size(2000)
    monkeypatch.setattr(text_embedding, "_WINDOW_TEXTS", 50)
    frame = TICKETS.sample(900, replace=True, random_state=0, ignore_index=True)
    assert np.array_equal(read_vectors(gs.Job(frame, embedding_model=MODEL)), model.encode([*frame["text"]]))


def test_each_distinct_text_is_encoded_once_across_files_and_columns(model, tmp_path):
    frame = TICKETS.assign(reply=TICKETS["text"].to_numpy()[::-1])
    frame.loc[5, "reply"] = None
    for name in "ab":
        frame.to_parquet(tmp_path / f"{name}.parquet", row_group_size=70)
    job = train_job([tmp_path / "a.parquet", tmp_path / "b.parquet"])
    job.pick(10)
    job.detector.predict(frame)
    assert sorted(model.texts) == sorted(TICKETS["text"])


def test_texts_are_encoded_in_order_of_length(model):
    gs.Job(TICKETS, embedding_model=MODEL)
    assert model.texts == sorted(model.texts, key=len, reverse=True)


def test_progress_bar_goes_to_stderr(model, capsys, monkeypatch):
    clock = iter(range(10**6))
    monkeypatch.setattr("tqdm.std.time", lambda: next(clock))
    gs.Job(TICKETS, embedding_model=MODEL)
    assert "400/400" in capsys.readouterr().err


def test_interrupted_run_resumes(model, table, tmp_path):
    model.max_text_count = 200
    with pytest.raises(KeyboardInterrupt):
        gs.Job(table, directory=tmp_path / "job", embedding_model=MODEL)
    model.max_text_count = np.inf
    gs.Job(table, directory=tmp_path / "job", embedding_model=MODEL)
    assert sorted(model.texts) == sorted(TICKETS["text"])


def test_segments_are_written_during_the_run(model, tmp_path, monkeypatch):
    monkeypatch.setattr(text_embedding, "_CHECKPOINT_SECONDS", 0)
    gs.Job(TICKETS, directory=tmp_path / "job", embedding_model=MODEL)
    assert len(list_segments(tmp_path / "job")) == 2


@pytest.mark.parametrize("name", [None, MODEL])
def test_reopened_job_loads_no_model(model, table, tmp_path, monkeypatch, name):
    train_job(table, directory=tmp_path / "job")
    reset_process_caches(monkeypatch)
    gs.Job(directory=tmp_path / "job", embedding_model=name).pick(10)
    assert len(model.loaded_models) == 1


def test_read_only_job_reads_its_vectors(model, table, tmp_path, monkeypatch):
    train_job(table, directory=tmp_path / "job")
    monkeypatch.setattr("os.access", lambda path, mode: False)
    gs.Job(directory=tmp_path / "job").suspects(3)
    assert len(model.texts) == len(TICKETS)


@pytest.mark.parametrize("directory", [None, "job"])
def test_add_encodes_only_new_texts(model, tmp_path, directory):
    frame = pd.concat([TICKETS[:50], NEW_TICKETS], ignore_index=True).assign(amount=1.5)
    job = train_job(
        TICKETS.assign(amount=np.linspace(2, 3, 400)), directory=directory and tmp_path / directory
    )
    job.add(frame)
    job.pick(10)
    assert sorted(model.texts) == sorted([*TICKETS["text"], *NEW_TICKETS["text"]])


def test_add_uses_the_loaded_model(model):
    train_job().add(NEW_TICKETS)
    assert len(model.loaded_models) == 1


def test_vectors_are_no_more_readable_than_the_table(model, table, tmp_path):
    table.chmod(0o600)
    gs.Job(table, directory=tmp_path / "job", embedding_model=MODEL)
    assert {stat.S_IMODE(path.stat().st_mode) for path in list_segments(tmp_path / "job")} == {0o600}


def test_scoring_does_not_write_to_the_job_directory(model, tmp_path):
    job = train_job(directory=tmp_path / "job")
    segments = list_segments(tmp_path / "job")
    job.detector.predict(NEW_TICKETS)
    assert list_segments(tmp_path / "job") == segments


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-4], lambda b: b[:-9] + b"\x7f" + b[-8:]])
def test_corrupt_segment_is_encoded_again(model, table, tmp_path, damage):
    expected = read_vectors(gs.Job(table, directory=tmp_path / "job", embedding_model=MODEL))
    (path,) = list_segments(tmp_path / "job")
    path.write_bytes(damage(path.read_bytes()))
    text_embedding._build_index.cache_clear()
    assert np.array_equal(read_vectors(gs.Job(directory=tmp_path / "job")), expected)


def test_other_rounding_is_not_a_change_of_the_frame(model, tmp_path):
    job = train_job(directory=tmp_path / "job")
    shutil.rmtree(tmp_path / "job" / "cache")
    model.noise = 1e-5
    job.pick(5)
    assert len(gs.Job(TICKETS, directory=tmp_path / "job").labels) == 120


def test_pickled_job_outlives_its_temporary_store(model):
    copy = pickle.loads(pickle.dumps(train_job()))
    assert Y[copy.suspects(5)].all()


def test_scoring_encodes_each_text_once_and_loads_the_model_once(model, detector_path):
    frame = pd.concat([NEW_TICKETS] * 2, ignore_index=True)
    for name in ("decision_function", "predict_proba", "in_range", "explain", "drift"):
        getattr(gs.load(detector_path), name)(frame)
    assert (sorted(model.texts), len(model.loaded_models)) == (sorted(NEW_TICKETS["text"]), 1)


def test_scratch_store_is_bounded(model, detector_path, monkeypatch):
    monkeypatch.setattr(text_embedding_columns, "_MAX_SCRATCH_SEGMENTS", 2)
    detector = gs.load(detector_path)
    for row in range(8):
        detector.predict(NEW_TICKETS[row : row + 1])
    assert len(list(text_embedding_columns._scratch_stores[0].directory.iterdir())) <= 3


@pytest.mark.parametrize("text", [NEW_TICKETS["text"][7], None, "", "  "])
def test_dict_scores_as_a_frame_does(detector_path, text):
    detector, frame = gs.load(detector_path), pd.DataFrame({"text": [text, "bad mod"]})
    actual = detector.decision_function({"text": text})[0]
    assert actual == pytest.approx(detector.decision_function(frame)[0], abs=1e-5)


def test_missing_text_is_not_flagged(detector_path):
    assert gs.load(detector_path).predict({"text": None}).tolist() == [0]


def test_explanation_shows_the_text_and_its_tokens(model):
    frame = TICKETS.assign(text=TICKETS["text"].where(~Y, TICKETS["text"] + " urgent urgent"))
    (reason,) = train_job(frame).detector.explain({"text": "rebate urgent"})
    assert reason.startswith("text = rebate urgent (has “urgent”")


def test_phrase_finds_rows_without_its_words(model):
    assert Y[gs.Job(TICKETS, embedding_model=MODEL).pick(15, like=UNSEEN_SYNONYMS[0])].all()


def test_phrase_search_ignores_other_columns_and_missing_texts(model):
    frame = TICKETS.assign(amount=np.random.default_rng(0).normal(size=400))
    frame.loc[::4, "text"] = None
    assert Y[gs.Job(frame, embedding_model=MODEL).pick(15, like=UNSEEN_SYNONYMS[0])].all()


def test_example_row_finds_its_synonyms(model):
    assert Y[gs.Job(TICKETS, embedding_model=MODEL).pick(15, like=[7])].all()


def test_texts_that_differ_in_case_are_duplicates(model):
    frame = pd.concat([TICKETS, TICKETS.map(str.upper)], ignore_index=True)
    assert len(gs.Job(frame, embedding_model=MODEL).pick(500, like="rebate")) == 400


def test_saving_warns_of_the_stored_embeddings(model, tmp_path, caplog):
    train_job().detector.save(tmp_path / "detector.npz")
    assert "holds the embeddings of some texts" in caplog.text


def test_detector_records_the_model_and_its_revision(detector_path):
    (column,) = gs.load(detector_path).to_dict()["columns"]["columns"]
    assert column["embedding"] == {"model": MODEL, "revision": COMMIT, "dimension": DIMENSION}


def test_loaded_detector_does_not_download_its_model(model, detector_path):
    model.is_cached = False
    with pytest.raises(gs.InputError, match="not in the cache"):
        gs.load(detector_path).predict(NEW_TICKETS)


@pytest.mark.parametrize("is_cached", [False, True])
def test_named_model_is_downloaded_at_its_revision_unless_cached(model, detector_path, is_cached):
    model.is_cached = is_cached
    gs.load(detector_path, embedding_model=MODEL).predict(NEW_TICKETS)
    assert [(m.revision, m.may_download) for m in model.loaded_models] == [(COMMIT, not is_cached)]


@pytest.mark.parametrize("rows", [NEW_TICKETS, {"text": "rebate"}])
def test_model_gets_the_detectors_device(model, detector_path, rows):
    gs.load(detector_path, device="cpu").predict(rows)
    assert model.loaded_models[0].device == "cpu"


def test_model_gets_the_jobs_device(model):
    train_job(device="cpu").pick(5, like="rebate")
    assert [loaded.device for loaded in model.loaded_models] == ["cpu"]


def test_detector_refuses_another_name(detector_path):
    with pytest.raises(gs.InputError, match=f"'{MODEL}' at revision {COMMIT}; got 'tests/other'"):
        gs.load(detector_path, embedding_model="tests/other")


def test_detector_without_a_model_refuses_one(tmp_path):
    train_job(embedding_model=None).detector.save(path := tmp_path / "detector.npz")
    with pytest.raises(gs.InputError, match="has no embedding model"):
        gs.load(path, embedding_model=MODEL)


@pytest.mark.parametrize("rows", [NEW_TICKETS, {"text": "rebate"}])
def test_detector_refuses_a_changed_directory(model, model_directory, monkeypatch, rows):
    detector = train_job(embedding_model=model_directory).detector
    (model_directory / "model.safetensors").write_text("other weights")
    reset_process_caches(monkeypatch)
    with pytest.raises(gs.InputError, match=r"revision sha256:\w+; got .* at revision sha256:"):
        detector.predict(rows)


def test_relative_directory_is_recorded_as_absolute(model, model_directory, monkeypatch):
    monkeypatch.chdir(model_directory.parent)
    assert f"embedded by {model_directory}" in gs.Job(TICKETS, embedding_model="model").describe()


def test_moved_directory_must_be_named(model, model_directory, tmp_path):
    train_job(embedding_model=model_directory).detector.save(path := tmp_path / "detector.npz")
    moved = model_directory.rename(tmp_path / "moved")
    with pytest.raises(gs.InputError, match="no longer in"):
        gs.load(path).predict(NEW_TICKETS)
    assert ranks_synonyms_first(gs.load(path, embedding_model=moved))


def test_job_follows_a_moved_directory_and_keeps_its_audit(model, model_directory, table, tmp_path):
    job = train_job(table, directory=tmp_path / "job", embedding_model=model_directory)
    job.learn(rows := job.audit(40), Y[rows])
    expected, moved = job.estimate(), model_directory.rename(tmp_path / "moved")
    gs.Job(directory=tmp_path / "job", embedding_model=moved)
    reopened = gs.Job(directory=tmp_path / "job")
    assert str(moved) in reopened.describe()
    assert str(reopened.estimate()) == str(expected)


def test_job_refuses_another_model(model, table, tmp_path):
    gs.Job(table, directory=tmp_path / "job", embedding_model=MODEL)
    with pytest.raises(gs.InputError, match=f"'{MODEL}' at revision {COMMIT}; got 'tests/other'"):
        gs.Job(directory=tmp_path / "job", embedding_model="tests/other")


def test_model_can_be_added_to_a_stored_job(model, table, tmp_path):
    train_job(table, directory=tmp_path / "job", embedding_model=None)
    gs.Job(directory=tmp_path / "job", embedding_model=MODEL)
    assert ranks_synonyms_first(gs.Job(directory=tmp_path / "job").detector)


def test_empty_name_removes_the_model(model, tmp_path):
    train_job(directory=tmp_path / "job")
    job = gs.Job(TICKETS, directory=tmp_path / "job", embedding_model="")
    assert ("embedded" in job.describe(), len(job.labels)) == (False, 120)


def test_text_column_that_is_kept_later_gets_the_model(model):
    job = gs.Job(TICKETS.assign(reply=make_tickets(seed=2)[0]["text"]), ignore="reply", embedding_model=MODEL)
    job.choose_columns(keep=["reply"])
    assert job.describe().count("embedded by") == 2


@pytest.mark.parametrize(
    "texts",
    [[f"Part {i} " for i in range(400)], [f"my card number {i % 5} is lost" for i in range(400)]],
    ids=["identifier", "category"],
)
def test_phrases_are_embedded_if_no_column_is_free_text(model, texts):
    frame = pd.DataFrame({"title": texts, "city": ["New York", "Paris"] * 200})
    assert f"Free text: 'title' (embedded by {MODEL})\n" in gs.Job(frame, embedding_model=MODEL).describe()


def test_phrases_beside_free_text_are_not_embedded(model):
    frame = TICKETS.assign(title=[f"Part {i}" for i in range(400)])
    assert gs.Job(frame, embedding_model=MODEL).describe().count("embedded by") == 1


@pytest.mark.parametrize(
    "X",
    [
        np.eye(40),
        np.eye(40).tolist(),
        sparse.eye_array(300, format="csr"),
        pd.DataFrame({"code": [f"C{i}" for i in range(40)], "amount": np.arange(40) ** 0.5}),
    ],
)
def test_input_without_text_is_rejected_before_the_model_loads(model, X):
    with pytest.raises(gs.InputError, match="needs a column of free text"):
        gs.Job(X, embedding_model=MODEL)
    assert not model.loaded_models


@pytest.mark.parametrize("name", ["./absent", "/absent", "a/b/c", 3])
def test_absent_directory_is_rejected(model, name):
    with pytest.raises(gs.InputError, match="must be a model's name or an existing directory"):
        gs.Job(TICKETS, embedding_model=name)


def test_directory_without_a_model_is_rejected(model, tmp_path):
    with pytest.raises(gs.InputError, match=r"neither modules\.json nor config\.json"):
        gs.Job(TICKETS, embedding_model=tmp_path)


@pytest.mark.parametrize("is_directory", [False, True])
def test_missing_extra_is_named(monkeypatch, model_directory, is_directory):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    reset_process_caches(monkeypatch)
    with pytest.raises(gs.InputError, match=r"pip install 'gpu_sampling\[embeddings\]'"):
        gs.Job(TICKETS, embedding_model=model_directory if is_directory else MODEL)


def test_model_is_restored_with_its_text_column(model, tmp_path):
    frame, directory = TICKETS.assign(amount=np.sin(np.arange(len(TICKETS)))), tmp_path / "job"
    gs.Job(frame, directory=directory, embedding_model=MODEL).choose_columns(ignore=["text"])
    (job := gs.Job(frame, directory=directory)).choose_columns(keep=["text"])
    assert f"embedded by {MODEL}" in job.describe()


def test_model_is_added_to_an_existing_job_of_repeated_phrases(model):
    job = gs.Job(pd.concat([TICKETS[:40]] * 10, ignore_index=True))
    assert "Free text" not in job.describe()
    job.choose_columns(embedding_model=MODEL)
    assert f"embedded by {MODEL}" in job.describe()


def test_dicts_are_encoded_once_for_all_methods(model):
    detector, rows = gs.Job(TICKETS, embedding_model=MODEL).detector, NEW_TICKETS[:5].to_dict("records")
    model.texts.clear()
    detector.predict(rows)
    detector.in_range(rows)
    assert sorted(model.texts) == sorted(NEW_TICKETS["text"][:5])
