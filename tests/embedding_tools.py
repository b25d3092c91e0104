"""A deterministic replacement for a sentence-transformers model, and a table that needs its synonyms."""

import zlib

import numpy as np
import pandas as pd

from gpu_sampling.preprocessing import embedding_model, text_embedding, text_embedding_columns

DIMENSION = 24
MODEL = "tests/fake"
COMMIT = "a" * 40
REFUND_WORDS = [f"refund{suffix}" for suffix in ("", "s")] + ["repay", "chargeback", "rebate", "credit"]
UNSEEN_SYNONYMS = ["zwkq", "qxjv"]  # they share no n-gram with any other word
_FILLER_WORDS = [f"{first}{second}" for first in ("ba", "mo", "ti", "lu", "no") for second in "dglmnps"]


class FakeTransformer:
    """The normalised sum of random word vectors. All the synonyms have one long vector."""

    max_seq_length = 256

    def __init__(self):
        self.texts, self.loaded_models = [], []
        self.max_text_count = np.inf  # a call beyond it is interrupted
        self.is_cached = True
        self.noise = 0.0  # simulates rounding that depends on the batch

    def get_embedding_dimension(self):
        return DIMENSION

    def encode(self, texts, **options):
        if len(self.texts) >= self.max_text_count:
            raise KeyboardInterrupt
        self.texts += texts
        vectors = np.array([sum(map(embed_word, text.split())) for text in texts]) + self.noise
        return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def embed_word(word):
    is_synonym = word in REFUND_WORDS + UNSEEN_SYNONYMS
    rng = np.random.default_rng(0 if is_synonym else zlib.crc32(word.encode()))
    return rng.normal(size=DIMENSION) * (4 if is_synonym else 1)


def install_fake_model(monkeypatch):
    transformer = FakeTransformer()

    def load_transformer(model):
        if not (transformer.is_cached or model.may_download):
            raise OSError("not in the cache")
        transformer.loaded_models.append(model)
        return transformer

    monkeypatch.setattr(embedding_model, "_resolve_commit", lambda name: COMMIT)
    monkeypatch.setattr(embedding_model, "_load_transformer", load_transformer)
    reset_process_caches(monkeypatch)
    return transformer


def reset_process_caches(monkeypatch):
    """Forget the loaded models and the scored texts, as a new process would."""
    monkeypatch.setattr(embedding_model, "_loaded_models", {})
    monkeypatch.setattr(text_embedding, "_recent", {})
    monkeypatch.setattr(text_embedding_columns, "_scratch_stores", [])


def make_tickets(row_count=400, seed=0, synonyms=REFUND_WORDS):
    """Return a frame of distinct texts, and its labels. Every twentieth text has one of `synonyms`."""
    rng, y = np.random.default_rng(seed), np.arange(row_count) % 20 == 7
    texts = [
        " ".join([*rng.choice(_FILLER_WORDS, 6), rng.choice(synonyms if rare else _FILLER_WORDS)])
        for rare in y
    ]
    return pd.DataFrame({"text": texts}), y
