"""The registry of model types, and deserialization by the stored type name."""

from gpu_sampling.models.ensemble.model import CascadeEnsemble
from gpu_sampling.models.forest import Forest
from gpu_sampling.models.learner import Model
from gpu_sampling.models.linear import DotKernelModel, LinearModel
from gpu_sampling.models.sklearn_adapter.host_model import HostModel
from gpu_sampling.models.svm.rbf import RbfFunction
from gpu_sampling.models.wrappers import FeatureSubsetModel, RescaledModel
from gpu_sampling.utils.serialization import StateDict


def deserialize_model(state: StateDict, n_features: int) -> Model:
    """Raise ValueError if `state` is incomplete or inconsistent."""
    try:
        for leaf_class in (Forest, LinearModel, RbfFunction, DotKernelModel):
            if state["kind"] == leaf_class.model_type:
                return leaf_class.from_dict(state, n_features)
        for composite_class in (CascadeEnsemble, RescaledModel, HostModel, FeatureSubsetModel):
            if state["kind"] == composite_class.model_type:
                return composite_class.from_dict(state, n_features, deserialize_model)
    except (LookupError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"model state is incomplete: {error!r}") from error
    raise ValueError(f"model type {state['kind']!r} is unknown")
