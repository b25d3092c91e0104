"""GPU-accelerated active learning for rare classes in large unlabelled tables."""

import importlib
from typing import TYPE_CHECKING, Any

from gpu_sampling.utils.errors import DeviceError as DeviceError
from gpu_sampling.utils.errors import InputError as InputError

if TYPE_CHECKING:
    from gpu_sampling.detector.detector import Detector as Detector
    from gpu_sampling.detector.serialization import load as load
    from gpu_sampling.evaluation.estimates import Estimate as Estimate
    from gpu_sampling.evaluation.metrics import measures as measures
    from gpu_sampling.evaluation.metrics import ratio_error as ratio_error
    from gpu_sampling.execution.dask.cluster import connected as connected
    from gpu_sampling.io.options import ReadOptions as ReadOptions
    from gpu_sampling.io.sql import SqlSource as SqlSource
    from gpu_sampling.job.job import Job as Job
    from gpu_sampling.models.mixture.estimator import GaussianMixture as GaussianMixture
    from gpu_sampling.models.self_training.estimator import (
        GatedSelfTrainingClassifier as GatedSelfTrainingClassifier,
    )
    from gpu_sampling.models.svm.estimator import SVC as SVC
    from gpu_sampling.sampling.samples import Grid as Grid
    from gpu_sampling.sampling.samples import Sample as Sample
    from gpu_sampling.sampling.samples import sample as sample
    from gpu_sampling.sampling.under_sampler import GridUnderSampler as GridUnderSampler
    from gpu_sampling.simulation.synthetic import paper_pool as paper_pool

# Imported lazily: importing scikit-learn alone takes longer than most commands run.
_MODULE_BY_NAME = {
    "GatedSelfTrainingClassifier": "models.self_training.estimator",
    "GaussianMixture": "models.mixture.estimator",
    "SVC": "models.svm.estimator",
    "measures": "evaluation.metrics",
    "ratio_error": "evaluation.metrics",
    "connected": "execution.dask.cluster",
    "paper_pool": "simulation.synthetic",
    "ReadOptions": "io.options",
    "SqlSource": "io.sql",
    "Grid": "sampling.samples",
    "GridUnderSampler": "sampling.under_sampler",
    "Sample": "sampling.samples",
    "sample": "sampling.samples",
    "Estimate": "evaluation.estimates",
    "Job": "job.job",
    "Detector": "detector.detector",
    "load": "detector.serialization",
}

__all__ = ["DeviceError", "InputError"]
__all__ += _MODULE_BY_NAME


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
