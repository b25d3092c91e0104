"""Real models, which are downloaded. Opt in with -m embeddings; a missing extra is then a failure."""

import json
import shutil
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from embedding_tools import reset_process_caches

import gpu_sampling as gs
from gpu_sampling.preprocessing.embedding_model import EmbeddingModel

pytestmark = pytest.mark.embeddings

MINILM, POTION = "sentence-transformers/all-MiniLM-L6-v2", "minishlab/potion-base-8M"
_TOPICS = [
    "my dog is sick and will not eat",
    "the invoice has the wrong amount",
    "the train was late again",
    "my password does not work",
    "the parcel never arrived",
    "the hotel room was noisy",
    "the laptop screen is cracked",
    "the concert was cancelled",
]
_ENDINGS = list(
    product(["today", "since Monday", "this week", "at noon"], ["thanks", "sorry", "help", "why"])
)
TICKETS = pd.DataFrame({"text": [f"{topic} {when}, {word}" for when, word in _ENDINGS for topic in _TOPICS]})
Y = TICKETS["text"].str.contains("dog").to_numpy()
NEW_TICKETS = pd.DataFrame({"text": ["our puppy vomits", "our bus got delayed", "cannot log in", None]})


@pytest.fixture(scope="module", autouse=True)
def require_marker_selection(pytestconfig):
    if "embeddings" not in pytestconfig.getoption("markexpr"):
        pytest.skip("opt in with -m embeddings")


@pytest.fixture(scope="module", params=[MINILM, POTION])
def job(request):
    job = gs.Job(TICKETS, random_state=0, embedding_model=request.param)
    job.learn(range(48), Y[:48])
    return job


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    from sentence_transformers import SentenceTransformer

    SentenceTransformer(MINILM).save(
        str(directory := tmp_path_factory.mktemp("model")), create_model_card=False
    )
    return directory


def test_phrase_finds_rows_without_its_words(job):
    assert Y[job.pick(5, like="puppy veterinarian")].all()


def test_saved_detector_ranks_a_paraphrase_first_without_a_download(job, tmp_path, monkeypatch):
    job.detector.save(path := tmp_path / "detector.npz")
    reset_process_caches(monkeypatch)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert gs.load(path).decision_function(NEW_TICKETS).argmax() == 0


def test_score_does_not_depend_on_the_batch(job):
    actual = job.detector.decision_function({"text": (text := "an ill cat")})[0]
    frame = pd.DataFrame({"text": [text, "a far longer message " * 20]})
    assert actual == pytest.approx(job.detector.decision_function(frame)[0], abs=1e-4)


def test_vectors_equal_the_librarys(model_directory):
    from sentence_transformers import SentenceTransformer

    actual = EmbeddingModel.from_name("all-MiniLM-L6-v2", "cpu").encode_texts(_TOPICS)
    np.testing.assert_allclose(actual, SentenceTransformer(str(model_directory)).encode(_TOPICS), atol=1e-5)


def test_copied_directory_gives_the_same_scores(model_directory, tmp_path, monkeypatch):
    job = gs.Job(TICKETS, random_state=0, embedding_model=model_directory)
    job.learn(range(48), Y[:48])
    job.detector.save(path := tmp_path / "detector.npz")
    expected = job.detector.decision_function(NEW_TICKETS)
    reset_process_caches(monkeypatch)
    detector = gs.load(path, embedding_model=shutil.copytree(model_directory, tmp_path / "copy"))
    np.testing.assert_allclose(detector.decision_function(NEW_TICKETS), expected, atol=1e-4)


def test_stored_revision_is_not_downloaded():
    model = replace(EmbeddingModel.from_name(MINILM, "cpu"), revision="0" * 40, may_download=False)
    with pytest.raises(gs.InputError, match=f"at revision {'0' * 40} is not on this machine"):
        model.encode_texts(["text"])


def test_unknown_model_is_rejected():
    with pytest.raises(gs.InputError, match="neither a directory nor a model"):
        gs.Job(TICKETS, embedding_model="sentence-transformers/no-such-model")


def test_uncached_model_is_rejected_without_a_network(monkeypatch, tmp_path):
    monkeypatch.setenv("SENTENCE_TRANSFORMERS_HOME", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(gs.InputError, match="could not be reached"):
        gs.Job(TICKETS, embedding_model=MINILM)


def test_models_own_code_is_not_run(tmp_path):
    (tmp_path / "custom.py").write_text(
        f"open({str(marker := tmp_path / '.executed')!r}, 'w')\nclass Module: ..."
    )
    (tmp_path / "modules.json").write_text(json.dumps([{"name": "0", "path": "", "type": "custom.Module"}]))
    with pytest.raises(gs.InputError, match="its own code, which is never run"):
        gs.Job(TICKETS, embedding_model=tmp_path)
    assert not marker.exists()
