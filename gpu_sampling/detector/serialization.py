"""Loading a detector file of any released format."""

import os
from dataclasses import replace

from gpu_sampling.detector.detector import Detector
from gpu_sampling.detector.migrations import upgrade_detector
from gpu_sampling.preprocessing.embedding_model import ModelName
from gpu_sampling.utils.errors import InputError, Option
from gpu_sampling.utils.object_storage import to_path
from gpu_sampling.utils.serialization import DESERIALIZATION_ERRORS, DETECTOR_FORMAT, read_archive


def load(
    path: str | os.PathLike[str], *, device: str = "auto", embedding_model: ModelName | None = None
) -> Detector:
    """Read a detector that `Detector.save` or `gpu-sampling report` wrote. It executes no stored code.

    Parameters
    ----------
    path : path or URI
    device : "auto", "cpu" or "cuda"
        The device for scoring, independent of the one used for training.
    embedding_model : str or path, optional
        The detector's embedding model: a directory to which it has moved, or its name, which allows its
        download. Any other model raises InputError.

    Returns
    -------
    Detector

    Examples
    --------
    >>> X, y = gs.paper_pool(2000)
    >>> job = gs.Job(X, random_state=0)
    >>> _ = job.learn(range(300), y[:300])
    >>> job.detector.save("detector.npz")
    >>> gs.load("detector.npz").predict([[2.9, 0.0], [0.0, 0.0]]).tolist()
    [1, 0]
    """
    path = to_path(path)
    try:
        state = upgrade_detector(read_archive(path))
        DETECTOR_FORMAT.check_header(state, path)
        detector = Detector.from_dict(state, device)
        if (columns := detector.columns) and columns.embedding_model:
            model = replace(columns.embedding_model, device=device)
            columns = columns.select_embedding_model(model, embedding_model or None, device)
        elif embedding_model:
            raise InputError(f"{path} has no embedding model. Omit ", Option("embedding_model"), ".")
        return replace(detector, columns=columns, sources=[path.absolute()])
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read the detector {path}: {error.strerror or error}.") from error
    except DESERIALIZATION_ERRORS as error:
        raise InputError(
            f"{path} is not a gpu_sampling detector, or is damaged or truncated ({error}). "
            "Its job can write it again."
        ) from error
