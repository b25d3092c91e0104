"""A pretrained text embedding model, pinned to one revision. The only module that imports its libraries."""

from __future__ import annotations

import hashlib
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from gpu_sampling.preprocessing.feature_store import FeatureStore, compute_key
from gpu_sampling.utils.atomic import get_file_version
from gpu_sampling.utils.errors import InputError, Option
from gpu_sampling.utils.serialization import StateDict

type ModelName = str | os.PathLike[str]

_OPTION, _DIGEST_PREFIX = Option("embedding_model"), "sha256:"
_BATCH_SIZE, _STATIC_BATCH_SIZE = 32, 256  # a static model has no length limit, and pads no text
_loaded_models: dict[tuple[str, str], Any] = {}  # by revision and device
_lock = threading.RLock()  # a tokenizer is not thread-safe, and a model already uses every core


@dataclass(frozen=True)
class EmbeddingModel:
    name: str  # a repository on the Hugging Face Hub, or an absolute path
    revision: str  # the repository's commit, or a digest of the directory's files
    dimension: int
    device: str = field(default="auto", compare=False)
    may_download: bool = field(default=False, compare=False)  # only if the user named it, not a stored file
    stores: tuple[FeatureStore, ...] = field(default=(), compare=False)  # that hold its vectors

    @classmethod
    def from_name(cls, name: ModelName, device: str) -> EmbeddingModel:
        """Load the current revision of a model."""
        with _translate_errors(name := _normalize_name(name)):
            revision = _compute_digest(name) if Path(name).is_dir() else _resolve_commit(name)
            model = cls(name, revision, 0, device, may_download=True)
            return replace(model, dimension=int(model._get_transformer().get_embedding_dimension()))

    def to_dict(self) -> StateDict:
        return {"model": self.name, "revision": self.revision, "dimension": self.dimension}

    @classmethod
    def from_dict(cls, state: StateDict) -> EmbeddingModel:
        return cls(str(state["model"]), str(state["revision"]), int(state["dimension"]))

    @property
    def entry_name(self) -> str:
        return f"embeddings_{compute_key(self.revision)}"

    def replace_name(self, name: ModelName) -> EmbeddingModel:
        """Return this model as the user has named it. Raises InputError if `name` is another model."""
        if (name := _normalize_name(name)) != self.name:
            self._check_revision(name)
        (model := replace(self, name=name, may_download=True)).verify_directory()
        return model

    def verify_directory(self) -> None:
        """Raise InputError if a local model has changed or moved, or a directory shadows a model's name."""
        if Path(self.name).is_dir():
            self._check_revision(self.name)
        elif self.revision.startswith(_DIGEST_PREFIX):
            raise InputError(
                f"The embedding model is no longer in {self.name}. Give its path as ", _OPTION, "."
            )

    def encode_texts(self, texts: list[str]) -> np.ndarray:
        """Return (len(texts), dimension) vectors of unit length."""
        with _translate_errors(self.name), _lock:
            model = self._get_transformer()
            size = _STATIC_BATCH_SIZE if model.max_seq_length == np.inf else _BATCH_SIZE
            vectors = model.encode(texts, batch_size=size, normalize_embeddings=True, show_progress_bar=False)
            return vectors.reshape(len(texts), self.dimension)

    def _check_revision(self, name: str) -> None:
        with _translate_errors(name):
            revision = _compute_digest(name) if Path(name).is_dir() else ""
        if revision != self.revision:
            problem = f"Expected the embedding model {self.name!r} at revision {self.revision}; got {name!r}"
            problem += f" at revision {revision}" if revision else ""
            raise InputError(f"{problem}. Its vectors would differ, so give the original as ", _OPTION, ".")

    def _get_transformer(self) -> Any:
        with _lock:
            if (key := (self.revision, self.device)) not in _loaded_models:
                self.verify_directory()
                try:  # a model in the Hub's local cache needs no network
                    _loaded_models[key] = _load_transformer(replace(self, may_download=False))
                except Exception:
                    if not self.may_download:
                        raise
                    _loaded_models[key] = _load_transformer(self)
            return _loaded_models[key]


def _resolve_commit(name: str) -> str:
    """Without a network, this is the commit in the Hub's local cache."""
    import sentence_transformers  # noqa: F401 (a missing extra is reported before any request)
    from huggingface_hub import resolve_revision

    return resolve_revision(name, cache_dir=os.environ.get("SENTENCE_TRANSFORMERS_HOME")).resolved


def _load_transformer(model: EmbeddingModel) -> Any:
    """Without `trust_remote_code`, the library imports only its own classes, and unpickles only tensors."""
    from huggingface_hub import try_to_load_from_cache
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding

    name, device = model.name, None if model.device == "auto" else model.device
    is_directory, cache_directory = Path(name).is_dir(), os.environ.get("SENTENCE_TRANSFORMERS_HOME")
    source: dict[str, Any] = {"revision": model.revision, "cache_folder": cache_directory}
    source["local_files_only"] = is_directory or not model.may_download
    if not StaticEmbedding.load_file_path(name, "modules.json", **source):
        if StaticEmbedding.load_config(name, **source).get("model_type") == "model2vec":
            return SentenceTransformer(modules=[StaticEmbedding.load(name, **source)], device=device)
        # The library would assume mean pooling. That is right only if the cache records the file's absence.
        is_known = is_directory or model.may_download
        if not (is_known or try_to_load_from_cache(name, "modules.json", cache_directory, model.revision)):
            problem = f"The embedding model {name!r} at revision {model.revision} is not on this machine. "
            raise InputError(problem, "To download it, add ", Option("embedding_model", name), ".")
    # Hub kernels are downloaded code. In half precision, a text's vector would depend on its batch.
    source |= {"trust_remote_code": False, "use_kernels": False, "model_kwargs": {"dtype": "float32"}}
    return SentenceTransformer(name, device=device, **source)


def _normalize_name(name: ModelName) -> str:
    """As in sentence-transformers, a directory takes precedence, and its own models need no organisation."""
    path = Path(str(name)).expanduser()
    if path.is_dir():
        return str(path.resolve())
    if not isinstance(name, str) or path.exists() or path.anchor or name[0] == "." or len(path.parts) > 2:
        raise InputError(_OPTION, f" must be a model's name or an existing directory; got {name!r}.")
    return name if "/" in name else f"sentence-transformers/{name}"


def _compute_digest(directory: str) -> str:
    """Hash the names and contents of the directory's files, other than hidden files and the model card."""
    root, digest = Path(directory), hashlib.sha256()
    if not any((root / name).is_file() for name in ("modules.json", "config.json")):
        raise ValueError("the directory has neither modules.json nor config.json")
    for parent, directories, names in root.walk(follow_symlinks=True):
        directories[:] = sorted(name for name in directories if name[0] != ".")
        for path in (parent / name for name in sorted(names) if name[0] != "." and name != "README.md"):
            digest.update(
                path.relative_to(root).as_posix().encode() + _hash_file(path, get_file_version(path))
            )
    return _DIGEST_PREFIX + digest.hexdigest()


@cache
def _hash_file(path: Path, version: tuple[int, ...]) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # the libraries raise their own types, OSError, ValueError and RuntimeError
        cause = " ".join(str(error).split()).rstrip(".")
        if isinstance(error, ModuleNotFoundError) and re.search(
            "sentence_transformers|huggingface_hub", cause
        ):
            cause = "it needs sentence-transformers. Install it: pip install 'gpu_sampling[embeddings]'"
        elif "trust_remote_code" in cause:
            cause = "it needs its own code, which is never run"
        elif getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
            cause = f"it is neither a directory nor a model that the Hugging Face Hub serves ({cause})"
        raise InputError(f"The embedding model {name!r} cannot be used: {cause}.") from error
