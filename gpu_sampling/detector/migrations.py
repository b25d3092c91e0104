"""Upgrades of stored detectors to the current format. No other module knows the older detector formats."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np

from gpu_sampling.utils.atomic import compute_file_checksum, write_atomically
from gpu_sampling.utils.serialization import DESERIALIZATION_ERRORS, DETECTOR_FORMAT, StateDict, read_archive

log = logging.getLogger("gpu_sampling")


def back_up_old_detector(path: Path) -> None:
    """Copy a detector of another format before it is replaced: this release cannot train it again."""
    with suppress(*DESERIALIZATION_ERRORS):
        if path.is_file() and (version := int(read_archive(path)["version"])) != DETECTOR_FORMAT.version:
            backup = path.with_stem(f"{path.stem}-format-{version}-{compute_file_checksum(path):08x}")
            with write_atomically(backup, [path]) as temporary_path:
                shutil.copyfile(path, temporary_path)
            log.warning("%s is replaced, and may score differently. The old one is kept as %s.", path, backup)


def upgrade_detector(stored: StateDict) -> StateDict:
    """Convert formats 1 and 2. Any other record is returned unchanged, for the caller to validate."""
    if stored["format"] != DETECTOR_FORMAT.header["format"] or stored["version"] not in (1, 2):
        return stored
    if stored["version"] == 2:  # format 3 has the same keys
        return stored | DETECTOR_FORMAT.header
    mixture = {name: stored[f"mixture_{name}"] for name in ("weights", "means", "covariances")}
    return DETECTOR_FORMAT.header | {
        "columns": upgrade_columns(stored["columns"]) if stored["columns"] else None,
        "scorer": upgrade_scorer(stored | {"knows_positives": stored["positives"] > 0}),
        "range": {"mixture": mixture, "least_log_density": stored["least_log_density"]},
        "training": {name: stored[name] for name in ("labels", "positives", "self_trained")}
        | {"solver": "an SVM, by Newton's method on the CPU"},
        "calibration": None,
        "target": "",
        "summary": None,
    }


def upgrade_columns(stored: StateDict) -> StateDict:
    return stored | {"columns": list(map(_upgrade_column, stored["columns"]))}


def _upgrade_column(stored: StateDict) -> StateDict:
    """Format 1 stored the fields of every column type for every column."""
    column = {key: stored[key] for key in ("name", "kind", "gaps")}
    if stored["kind"] == "category":
        return column | _upgrade_categories(stored["levels"], stored["apart"])
    if stored["kind"] == "number":
        return column | {"lenient": stored["lenient"], "percent_is_one": True}
    return column | {"reason": stored["reason"]}


def _upgrade_categories(categories: list[str], one_hot: list[str]) -> StateDict:
    """Format 1 one-hot encoded the categories in `one_hot`, and binary encoded the others."""
    from gpu_sampling.io.arrow import to_string_array
    from gpu_sampling.io.cell_format import normalize_categories

    codes = {category: 1 << index for index, category in enumerate(one_hot)}
    binary = [category for category in categories if category not in codes]
    codes |= {category: number << len(one_hot) for number, category in enumerate(binary, 1)}
    # If two categories normalise to one string, the second keeps its original, so that its outputs remain.
    normalized = normalize_categories(to_string_array(categories)).to_pylist()
    for old, new in zip(categories, normalized, strict=True):
        if new not in codes:
            codes[new] = codes.pop(old)
    return {"levels": list(codes), "codes": list(codes.values())}


def upgrade_scorer(stored: StateDict) -> StateDict:
    """Convert format 1, which stored arrays in a detector and lists in an audit."""
    scaling = {name: np.array(stored[name]) for name in ("centre", "scale", "gap_columns", "limits", "gains")}
    svm = {name: np.array(stored[name]) for name in ("support", "coefficients", "gammas")}
    return {
        "scaling": scaling | {"logs": np.zeros((5, len(scaling["centre"])))},
        "model": {"kind": "rbf", **svm, "intercept": float(stored["intercept"])},
        "threshold": 0.0,
        "knows_positives": bool(stored["knows_positives"]),
    }
