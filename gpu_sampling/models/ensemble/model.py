"""A fitted two-stage ensemble. Most rows are scored only by the first stage, which is the cheapest."""

from __future__ import annotations

from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from gpu_sampling.backends import Backend, cpu
from gpu_sampling.backends.array_utils import compute_slice_size, take_rows
from gpu_sampling.backends.types import Array, SoftsignScaling
from gpu_sampling.models.ensemble.density_features import DensityFeatures
from gpu_sampling.models.learner import Model, ModelDeserializer
from gpu_sampling.models.svm.rbf import RbfFunction
from gpu_sampling.utils.serialization import StateDict, read_finite_array

if TYPE_CHECKING:
    from gpu_sampling.utils.onnx_graph import Graph, Tensor

_SLICE_VALUES = 1 << 21  # feature values per call of the second stage
_MIN_SLICE_ROWS = 4096


@dataclass(frozen=True)
class EnsembleMember:
    model: Model
    weight: float
    uses_densities: bool  # whether the density features are appended to its input

    def to_dict(self) -> StateDict:
        return {"model": self.model.to_dict(), "weight": self.weight, "reads_densities": self.uses_densities}


@dataclass(frozen=True)
class CascadeRule:
    """Combines the first stage's score and the second stage's vote. The fields are stored in this order.

    The vote's contribution is non-negative, so no row below `ramp_start` outranks a row above it. Its weight
    rises linearly up to `ramp_end`, so a score does not jump when rounding moves a row across `ramp_start`.
    """

    ramp_start: float  # the first-stage score up to which the second stage is skipped
    ramp_end: float  # the first-stage score from which the vote has weight 1
    min_vote: float  # the vote imputed for a skipped row
    first_stage_weight: float
    offset: float

    def compute_base_scores(self, first_stage_scores: Array) -> Array:
        return first_stage_scores * self.first_stage_weight + (self.min_vote + self.offset)

    def compute_gain(self, first_stage_scores: Array, vote: Array) -> Array:
        # Only `array + scalar` and `array * scalar` are used, because CuPy compiles each operator separately.
        weight = (first_stage_scores + -self.ramp_start) * (1 / (self.ramp_end - self.ramp_start))
        return weight.clip(0.0, 1.0) * (vote + -self.min_vote).clip(0.0, np.inf)


@dataclass(frozen=True)
class SecondStage:
    """The members that score the rows that pass the first stage."""

    members: tuple[EnsembleMember, ...]
    densities: DensityFeatures

    def compute_vote(self, X: Array, backend: Backend) -> Array:
        augmented = self.densities.append_features(X, backend)
        errors = self.densities.estimate_errors(X, backend)
        first, *others = (
            member.model.score_inexact_rows(augmented if member.uses_densities else X, backend, errors)
            * member.weight
            for member in self.members
        )
        vote = sum(others, first)
        # Rounding would decide a tree's branch for a few rows, so those are scored in float64 on the host.
        if errors and len(ambiguous := backend.filter_scores(vote, None, -np.inf)[0]):
            exact_vote = self.compute_vote(backend.to_host(take_rows(X, ambiguous)), cpu)
            vote[ambiguous] = backend.xp.asarray(exact_vote.astype(vote.dtype))
        return vote

    def build_onnx(self, X: Tensor, offset: float) -> Tensor:
        """Add to an ONNX graph the vote plus `offset`."""
        augmented = self.densities.build_onnx(X)
        first, *others = (m.model.build_onnx(augmented if m.uses_densities else X) for m in self.members)
        return first.append_columns(*others).apply_affine(np.array([m.weight for m in self.members]), offset)


@dataclass(frozen=True)
class CascadeEnsemble(Model):
    svm: RbfFunction  # the first stage
    second_stage: SecondStage
    cascade: CascadeRule

    model_type: ClassVar[str] = "committee"

    @property
    def first_stage(self) -> RbfFunction:
        return self.svm

    def score_rows(self, X: Array, backend: Backend) -> Array:
        return self._add_second_stage(self.svm.score_rows(X, backend), X, backend, None)

    def score_raw_rows(self, X: Array, backend: Backend, scaling: SoftsignScaling) -> Array:
        """Features are stored only for the rows that pass the first stage."""
        if len(X) == 1:  # scaled once for both stages
            return super().score_raw_rows(X, backend, scaling)
        return self._add_second_stage(self.svm.score_raw_rows(X, backend, scaling), X, backend, scaling)

    def build_onnx(self, X: Tensor) -> Tensor:
        """`CascadeRule` in few nodes. The second stage scores a whole block, if any of its rows passes."""
        rule, scores = self.cascade, self.svm.build_onnx(X)

        def build_gain(branch: Graph) -> Tensor:
            features, first = (branch.get_tensor(tensor.name, tensor.dtype) for tensor in (X, scores))
            slope = np.array([1 / (rule.ramp_end - rule.ramp_start)])
            weight = first.apply_affine(slope, -rule.ramp_start * slope).clip(0, 1)
            return weight * self.second_stage.build_onnx(features, -rule.min_vote).apply("Relu")

        is_needed = scores.apply("ReduceMax") > rule.ramp_start
        return rule.compute_base_scores(scores).add_if(is_needed, build_gain)

    def _add_second_stage(
        self, first_stage_scores: Array, X: Array, backend: Backend, scaling: SoftsignScaling | None
    ) -> Array:
        scores = self.cascade.compute_base_scores(first_stage_scores)
        passing, _ = backend.filter_scores(first_stage_scores, None, -self.cascade.ramp_start)
        # The vote needs several times a row's GPU memory budget, so a slice is a fraction of the block.
        max_rows = max(len(X) // 8, _MIN_SLICE_ROWS)
        step = min(compute_slice_size(X, backend, X.shape[1], _SLICE_VALUES), max_rows)
        for start in range(0, len(passing), step):
            rows = passing[start : start + step]
            features = backend.scale_features(take_rows(X, rows), scaling) if scaling else take_rows(X, rows)
            vote = self.second_stage.compute_vote(features, backend)
            gain = self.cascade.compute_gain(take_rows(first_stage_scores, rows), vote)
            scores[rows] = take_rows(scores, rows) + gain.astype(scores.dtype, copy=False)
        return scores

    def to_dict(self) -> StateDict:
        return {
            "kind": self.model_type,
            "screen": self.svm.to_dict(),
            "members": [member.to_dict() for member in self.second_stage.members],
            "densities": self.second_stage.densities.to_dict(),
            "cascade": np.array(astuple(self.cascade)),
        }

    @classmethod
    def from_dict(cls, state: StateDict, n_features: int, deserialize: ModelDeserializer) -> Model:
        densities = DensityFeatures.from_dict(state["densities"], n_features)
        members = []
        for member in state["members"]:
            uses_densities = bool(member["reads_densities"])
            input_width = n_features + len(densities.mixtures) if uses_densities else n_features
            weight = float(read_finite_array(member, "weight", ()))
            members.append(EnsembleMember(deserialize(member["model"], input_width), weight, uses_densities))
        cascade = CascadeRule(*read_finite_array(state, "cascade", (5,)).tolist())
        if not members or cascade.ramp_end <= cascade.ramp_start:
            raise ValueError(f"ensemble needs members and a rising ramp; got {len(members)} and {cascade}")
        svm = RbfFunction.from_dict(state["screen"], n_features)
        return cls(svm, SecondStage(tuple(members), densities), cascade)
