"""The public `Detector`, which scores raw rows."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpu_sampling.backends.types import Array
from gpu_sampling.detector.attribution import Explainer, format_attributions
from gpu_sampling.detector.calibration import Calibration
from gpu_sampling.detector.drift import Drift, DriftSample, DriftTest
from gpu_sampling.detector.history import check_history, open_history
from gpu_sampling.detector.migrations import back_up_old_detector
from gpu_sampling.detector.out_of_distribution import OutOfDistributionDetector
from gpu_sampling.detector.range_check import RangeCheck
from gpu_sampling.detector.scorer import Scorer
from gpu_sampling.detector.subclasses import SubclassModel, take_names
from gpu_sampling.detector.summary import PoolSummary
from gpu_sampling.execution import Block, Pool, open_pool
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.preprocessing.column_encoding import TableEncoding
from gpu_sampling.preprocessing.inputs import InputData, list_records, open_input
from gpu_sampling.utils.atomic import SourcePaths
from gpu_sampling.utils.errors import InputError, Option
from gpu_sampling.utils.object_storage import ObjectPath, to_path
from gpu_sampling.utils.serialization import DETECTOR_FORMAT, StateDict, write_archive

if TYPE_CHECKING:
    from gpu_sampling.preprocessing.records import RecordEncoder

_PRIVACY_WARNING = (
    "%s holds the numeric values of some rows, so share it as you would those rows. Words and categories "
    "are stored as hashes, but someone who guesses one can confirm the guess."
)
_KINDS_PRIVACY_WARNING = " The names of the kinds are stored as plain text."
PROVISIONAL_CALIBRATION_WARNING = (
    "The probabilities are rough until an audit has been labelled, and NaN with no positive label."
)
NO_CALIBRATION_MESSAGE = (
    "This detector is from an older release and has no probabilities. Its job can write it again."
)
NO_SUMMARY_MESSAGE = (
    "Drift cannot be checked: this detector is from an older release and has no pool summary. "
    "Its job can write it again."
)

_EXPLAIN_BATCH_VALUES = 1 << 21

log = logging.getLogger("gpu_sampling")


class TrainingSummary(NamedTuple):
    label_count: int
    positive_count: int
    self_trained: bool  # whether pseudo-labelled rows were used
    solver: str  # a description of the model, its solver and the device

    def to_dict(self) -> StateDict:
        return {
            "labels": self.label_count,
            "positives": self.positive_count,
            "self_trained": self.self_trained,
            "solver": self.solver,
        }

    @classmethod
    def from_dict(cls, state: StateDict) -> TrainingSummary:
        summary = cls(state["labels"], state["positives"], state["self_trained"], state["solver"])
        if list(map(type, summary)) != [int, int, bool, str]:
            raise ValueError(f"'training' must hold (int, int, bool, str); got {tuple(summary)!r}")
        return summary


@dataclass(frozen=True, repr=False, eq=False)
class Detector:
    """A job's result: a fitted scikit-learn classifier over raw rows, from `Job.detector` or `gs.load`.

    Every method's `X` is an array, a data frame, file paths, a dict as one row, or a list of dicts.
    Tables are matched to the training pool's columns by name. Results follow the input: a GPU array for GPU
    input, and a Series for a pandas frame. `device` overrides the job's, or the one given to `gs.load`.
    A dict is the fastest input for one row, and threads may share a detector.

    A detector with history features also needs the rows that precede `X`. Pass them as `history`, in any form
    that `X` may have; they may overlap `X`. A warning counts the rows whose history is too short.

    It implements scikit-learn's estimator protocol without inheritance, so scoring does not import
    scikit-learn. As with `sklearn.frozen.FrozenEstimator`, `fit` and `clone` return it unchanged.

    Examples
    --------
    >>> X, y = gs.paper_pool(2000)
    >>> job = gs.Job(X, random_state=0)
    >>> _ = job.learn(range(300), y[:300])
    >>> job.detector.predict([[2.9, 0.0], [0.0, 0.0]])
    array([1, 0])
    """

    scorer: Scorer
    ood_detector: OutOfDistributionDetector  # on the scorer's features
    columns: TableEncoding | None  # None if the pool was an array
    training: TrainingSummary
    device: str = "auto"
    sources: SourcePaths = ()  # input files; a saved detector is no more readable than they are
    calibration: Calibration | None = None  # None in format 1
    target: str = ""  # a description of the threshold target, such as "90% recall"
    summary: PoolSummary | None = None  # None in format 1
    performance: str = ""  # a description of the out-of-sample precision and recall, if it was audited
    id_column: str = ""  # written first among a scored table's own columns
    subclasses: SubclassModel | None = None  # None if no training label has a kind

    def decision_function(self, X: Any, *, history: Any = None, device: str | None = None) -> Array:
        """Score rows.

        Returns
        -------
        (n,) scores. Higher scores indicate the rare class; rows above 0 are flagged.
        """
        return self._map_rows(X, history, device, self.scorer.score_block, "score")

    def predict(self, X: Any, *, history: Any = None, device: str | None = None) -> Array:
        """Flag rows.

        Returns
        -------
        (n,) 1 for a flagged row, else 0.
        """
        return self._map_rows(X, history, device, self._without_subclasses._predict_block, "flagged")

    def predict_proba(self, X: Any, *, history: Any = None, device: str | None = None) -> Array:
        """Estimate each row's probability of being normal, and of being rare.

        The probabilities are calibrated to the job's pool: over rows from its distribution they sum to about
        the number of positives. They are approximate until an audit has been labelled, and do not depend on
        the threshold. They are NaN until a label is positive.

        Returns
        -------
        (n, 2) probabilities. They are an array for a pandas frame too, as in scikit-learn.
        """
        if self.calibration is None:
            raise InputError(NO_CALIBRATION_MESSAGE)
        if self.calibration.is_provisional:
            self._warn_once(PROVISIONAL_CALIBRATION_WARNING)
        return self._map_rows(X, history, device, self._without_subclasses._predict_block_proba, None)

    def predict_kind(self, X: Any, *, history: Any = None, device: str | None = None) -> Any:
        """Name each row's subclass. Raises InputError if no training label has a kind.

        Every row gets its most probable kind, even if it is not flagged: combine the result with `predict`.
        A job's detector trains the kinds' models when they are first needed.

        Returns
        -------
        (n,) strings from `kinds_`, on the host.
        """
        model = self._require_subclasses()
        return take_names(model.names, self._map_rows(X, history, device, model.predict_indices, "kind"))

    def predict_kind_proba(self, X: Any, *, history: Any = None, device: str | None = None) -> Array:
        """Estimate the probability that each row is a positive of each kind. Sort by one to find that kind.

        A row's probabilities sum to at most 1, and to at least `predict_proba` if all positives have kinds.

        Returns
        -------
        (n, k) probabilities, in the order of `kinds_`. They are an array for a pandas frame too.
        """
        self._require_subclasses()
        if self.calibration and self.calibration.is_provisional:
            self._warn_once(PROVISIONAL_CALIBRATION_WARNING)
        return self._map_rows(X, history, device, self.compute_kind_probabilities, None)

    def in_range(self, X: Any, *, history: Any = None, device: str | None = None) -> Array:
        """Detect out-of-distribution rows.

        Returns
        -------
        (n,) False for rows unlike any in the training pool, whose scores are unreliable.
        """
        return self._map_rows(X, history, device, self.range_check.compute_in_range, "in_range")

    def explain(self, X: Any, *, history: Any = None) -> Any:
        """Describe each row's feature attributions, with the table's column names and values.

        Up to three columns are named, each with its contribution to the score relative to a typical row. It
        costs up to 96 model evaluations per row, on the CPU, so use it for the rows that will be reviewed.

        Returns
        -------
        (n,) strings on the host, such as "amount = 9400 (usually 52, +1.31); country = NZ (+0.40)".
        """
        data, pool = self.open_rows(X, history=history)
        return _attach_index(self.explain_rows(data, pool, np.arange(pool.n_rows)), data, "reasons")

    def drift(self, X: Any, *, history: Any = None, device: str | None = None) -> Drift:
        """Test each column, the scores and the flagged fraction for drift from the pool, in one scan.

        Returns
        -------
        Drift
            `drifted` is True if any difference is statistically significant and large enough to matter.
            `columns` names the drifted columns. It prints as a few sentences.
        """
        return self.compute_drift(*self.open_rows(X, device, history=history))

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, history: Any = None) -> float:
        """Return the accuracy of `predict` against the labels `y`, as scikit-learn classifiers do."""
        from gpu_sampling.models.validation import compute_accuracy

        return compute_accuracy(y, self.predict(X, history=history), sample_weight)

    def make_onnx_inputs(self, X: Any, *, history: Any = None) -> dict[str, np.ndarray]:
        """Convert rows to the inputs of the model that `Job.export_onnx` writes, with their history features.

        Returns
        -------
        An array for each input, by name, as ONNX Runtime's `InferenceSession.run` takes them.
        """
        from gpu_sampling.detector.onnx_export.schema import InputSchema

        data, pool = self.open_rows(X, history=history)
        return InputSchema(self.columns, pool, self.kinds_).read_rows(data, pool, np.arange(pool.n_rows))

    def describe(self) -> str:
        """Describe the training labels, the solver, the device, the threshold target and the performance."""
        label_count, positive_count, _, solver = self.training
        text = f"Trained on {label_count:,} labels, {positive_count:,} of them rare: {solver}."
        target = self.target and f"Its threshold was set for {self.target} on its pool."
        spec = self.columns.history if self.columns else None
        history = f"It needs earlier rows as history, for {spec.describe_history()}." if spec else ""
        return " ".join(filter(None, (text, history, target, self.performance)))

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write one file for `gs.load`. It contains no pickle, but some rows' values and the kinds' names.

        Parameters
        ----------
        path : path or URI
            A detector whose learner cannot be stored safely raises InputError, and nothing is written.
        force : bool
            Replace a file that is not a detector.
        """
        path = to_path(path)
        if not isinstance(path, ObjectPath) and not path.parent.is_dir():
            raise InputError(f"{path} cannot be written: there is no directory {path.parent}.")
        if not force and path.is_file() and path.stat().st_size and not DETECTOR_FORMAT.is_format_of(path):
            raise InputError(f"{path} is not a detector. To overwrite it, use ", Option("force", True), ".")
        state = DETECTOR_FORMAT.header | self.to_dict()
        back_up_old_detector(path)
        write_archive(path, state, self.sources)
        log.warning(_PRIVACY_WARNING + (_KINDS_PRIVACY_WARNING if self.subclasses else ""), path)
        if self.columns and self.columns.embedding_model:
            log.warning("It also holds the embeddings of some texts, which reveal their meaning.")

    @property
    def explainer(self) -> Explainer:
        """Without a pool summary, the baseline row is the median of each column."""
        baseline = self.summary.baseline_row if self.summary else self.scorer.scaling.parameters.centre
        return Explainer(self.scorer, self.columns, baseline)

    @property
    def self_trained(self) -> bool:
        return self.training.self_trained

    @property
    def classes_(self) -> np.ndarray:
        return np.array([0, 1])

    @property
    def kinds_(self) -> np.ndarray:
        """The kinds of the training labels, sorted. It is empty if they have none."""
        return np.array(self.subclasses.names if self.subclasses else (), object)

    @property
    def n_features_in_(self) -> int:
        return len(self.columns.input_names) if self.columns else self.scorer.n_columns

    @property
    def feature_names_in_(self) -> np.ndarray:
        if self.columns is None or not self.columns.has_header:
            raise AttributeError("feature_names_in_ is not defined: the training pool had no column names.")
        return np.array(self.columns.input_names, object)

    def fit(self, X: Any = None, y: Any = None, **_: Any) -> Detector:
        """Return the detector unchanged. Only a job trains a detector."""
        return self

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {}

    def __sklearn_clone__(self) -> Detector:
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, InputTags, Tags, TargetTags

        return Tags(
            "classifier",
            TargetTags(required=True),
            classifier_tags=ClassifierTags(multi_class=False),
            input_tags=InputTags(allow_nan=True, categorical=True, string=True),
        )

    def __repr__(self) -> str:
        n_labels, n_positives, *_ = self.training
        return f"<Detector: {self.n_features_in_:,} features, {n_labels:,} labels, {n_positives:,} positive>"

    def to_dict(self) -> StateDict:
        return {
            "columns": None if self.columns is None else self.columns.anonymize_categories().to_dict(),
            "scorer": self.scorer.to_dict(),
            "range": self.ood_detector.to_dict(),
            "training": self.training.to_dict(),
            "calibration": self.calibration.to_dict() if self.calibration else None,
            "target": self.target,
            **({"metrics": self.performance} if self.performance else {}),
            **({"id_column": self.id_column} if self.id_column else {}),
            **({"subclasses": self.subclasses.to_dict()} if self.subclasses else {}),
            "summary": self.summary.to_dict() if self.summary else None,
        }

    @classmethod
    def from_dict(cls, state: StateDict, device: str) -> Detector:
        scorer, training = Scorer.from_dict(state["scorer"]), TrainingSummary.from_dict(state["training"])
        columns = None if state["columns"] is None else TableEncoding.from_dict(state["columns"])
        width, target = scorer.n_columns, str(state["target"])
        if columns is not None and len(columns.output_names) != width:
            raise ValueError(f"'columns' has {len(columns.output_names)} outputs; 'scorer' expects {width}")
        ood_detector = OutOfDistributionDetector.from_dict(state["range"], len(scorer.scaling.source_columns))
        calibration = Calibration.from_dict(state["calibration"]) if state["calibration"] else None
        summary = PoolSummary.from_dict(state["summary"], columns, width) if state["summary"] else None
        performance, id_column = (str(state.get(key, "")) for key in ("metrics", "id_column"))
        subclasses = SubclassModel.from_dict(state["subclasses"], width) if "subclasses" in state else None
        if subclasses and not calibration:
            raise ValueError("'subclasses' needs a 'calibration'")
        fields = scorer, ood_detector, columns, training, device, (), calibration, target, summary
        return cls(*fields, performance, id_column, subclasses)

    def open_rows(
        self, X: Any, device: str | None = None, options: ReadOptions | None = None, history: Any = None
    ) -> tuple[InputData, Pool]:
        """Open `X` as a pool with the training pool's encoding."""
        X, history = _convert_dict(X, self.columns), _convert_dict(history, self.columns)
        n_columns = self.scorer.n_columns
        columns = self.columns or TableEncoding.from_input(X, n_columns)
        if history is not None and not (columns and columns.history):
            self._warn_once("The history is not used: this detector has no history features.")
        past, device = open_history(history, columns, options), device or self.device
        data = open_input(X, options=options, columns=columns, past=past, device=device)
        check_history(data, self.summary, has_past=history is not None)
        pool = open_pool(data.source, device)
        if pool.n_columns != n_columns:
            raise InputError(f"X has {pool.n_columns} columns, but the detector was trained on {n_columns}.")
        return data, pool

    def explain_rows(self, data: InputData, pool: Pool, rows: np.ndarray) -> np.ndarray:
        texts: list[str] = []
        batch_size = max(1, _EXPLAIN_BATCH_VALUES // pool.n_columns)
        for batch in (rows[start : start + batch_size] for start in range(0, len(rows), batch_size)):
            cells = data.take_input_cells(batch) if self.columns else None
            texts += map(format_attributions, self.explainer.explain_rows(pool.take_rows(batch), cells))
        return np.array(texts, object)

    def compute_drift(self, data: InputData, pool: Pool) -> Drift:
        if self.summary is None:
            raise InputError(NO_SUMMARY_MESSAGE)
        drift_test = DriftTest(self.summary, self.columns, pool)
        sample_block = partial(self._without_subclasses._sample_block, drift_test)
        sample = pool.reduce_blocks(sample_block, DriftSample.from_samples)
        return drift_test.compute_drift(sample, data, self.scorer)

    def _sample_block(self, drift_test: DriftTest, block: Block) -> DriftSample:
        return drift_test.sample_block(block, self.scorer.score_block(block))

    def _predict_block(self, block: Block) -> Array:
        return (self.scorer.score_block(block) > 0).astype(np.int64)

    def _predict_block_proba(self, block: Block) -> Array:
        assert self.calibration is not None
        positive = self.calibration.compute_probabilities(self.scorer.score_block(block), block.backend.xp)
        return block.backend.xp.stack([1 - positive, positive], axis=1)

    def compute_kind_probabilities(self, block: Block, scores: Array | None = None) -> Array:
        """`scores` are those of `scorer`, if they are known."""
        assert self.calibration is not None
        scores = self.scorer.score_block(block) if scores is None else scores
        calibration = self.calibration.apply_offset(-(threshold := self.scorer.threshold))
        return self._require_subclasses().compute_probabilities(block, scores + threshold, calibration)

    def _require_subclasses(self) -> SubclassModel:
        """Train the model now, so that the threads of a scan do not each train it."""
        if self.subclasses is None:
            raise InputError(
                "This detector has no kinds. Give a kind to some positive labels outside the audits, and "
                "take the detector from its job again."
            )
        self.subclasses.get_scorers()
        return self.subclasses

    @cached_property
    def _without_subclasses(self) -> Detector:
        """Dask pickles a bound method's detector, which would train the kinds' models."""
        return replace(self, subclasses=None)

    @cached_property
    def range_check(self) -> RangeCheck:
        return RangeCheck(self.scorer, self.ood_detector, self.columns, self.summary)

    def _map_rows(
        self, X: Any, history: Any, device: str | None, function: Callable[[Block], Array], name: str | None
    ) -> Array:
        """For a pandas frame, the result is a Series called `name`, unless that is None."""
        X, device = _convert_dict(X, self.columns), device or self.device
        if history is None and (records := list_records(X)) and self._record_encoder:
            batch = self._record_encoder.encode_records(records)
            if len(batch) == 1 and device in ("auto", "cpu"):
                return function(Block.from_host(batch))
            return open_pool(batch, device).map_rows(function)
        data, pool = self.open_rows(X, device, history=history)
        return _attach_index(pool.map_rows(function), data, name)

    @cached_property
    def _record_encoder(self) -> RecordEncoder | None:
        """None if the features need more than a record's own cells."""
        from gpu_sampling.preprocessing.records import RecordEncoder

        columns = self.columns or TableEncoding.from_column_count(self.scorer.n_columns)
        needs_more = columns.history or columns.columns[0].column_type == "sparse matrix"
        return None if needs_more else RecordEncoder(columns)

    def _warn_once(self, message: str) -> None:
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            log.warning(message)

    @cached_property
    def _logged_warnings(self) -> set[str]:
        return set()


def _attach_index(result: Array, data: InputData, name: str | None) -> Array:
    if data.index is None or name is None:
        return result
    import pandas

    return pandas.Series(result, index=data.index, name=name)


def _convert_dict(cells: Any, columns: TableEncoding | None) -> Any:
    """A dict with a scalar or an embedding is one record. Any other dict holds columns."""
    if not isinstance(cells, Mapping):
        return cells
    if any(isinstance(cell, str | Mapping) or not hasattr(cell, "__len__") for cell in cells.values()):
        return [cells]
    vectors = (cells.get(c.name, ()) for c in (columns.features if columns else ()) if not c.is_displayable)
    if any(isinstance(next(iter(vector), None), Real) for vector in vectors):
        return [cells]
    import pyarrow as pa

    try:
        return pa.table({str(name): column for name, column in cells.items()})
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise InputError(f"The dict X is neither one row nor columns of equal length: {error}") from error
